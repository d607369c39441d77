"""Runs the protocol: the only lock, the only caller of a transport, the only wait loop."""
