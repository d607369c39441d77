# Compiled, with no C types.
