"""Transfers between two ranks of one host, through memory that both have mapped.

Python has no memory fence, so this package can be used only where the engine is compiled.
"""
