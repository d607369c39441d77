"""The program behind scripts/gpu-check."""
