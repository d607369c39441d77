"""Collectives: the backend's own where it has them, and otherwise over messages."""
