"""Tools for testing code that uses commlib. The pytest plug-in loads by itself."""

from commlib.testing.threads import run_ranks

__all__ = ["run_ranks"]
