"""Addresses, sockets and blocking calls, for the start of a communicator and for backends."""
