"""The `commlib` command."""

from commlib.cli.app import main

__all__ = ["main"]
