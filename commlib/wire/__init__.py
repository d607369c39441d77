"""What a frame is made of, beyond the kernel's own nodes: outlines, formats and scalars."""
