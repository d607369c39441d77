"""Moves arrays between any two shardings. `planner` is pure: layouts in, pieces out."""
