"""Trees that the kernel cannot read or fill by itself: users' classes, `out` and adapters."""
