"""Streams, staging, the launching thread and the watch on queued work, for arrays on a GPU."""
