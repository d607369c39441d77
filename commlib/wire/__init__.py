"""Trees to bytes and back. Pure functions: nothing here does I/O, imports or runs code."""
