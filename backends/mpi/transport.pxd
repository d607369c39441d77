# Compiled, with no C types, so that no signal handler runs in the middle of a transfer's start.
