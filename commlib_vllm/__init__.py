"""The engine with which a vLLM server follows a feed of weights. docs/vllm.md says how to use it.

    engine: what vLLM calls -> session: one attachment -> fitting, loading -> reloading: the model
    driver: the first worker's thread, which pauses and updates the server through its own routes

Every vLLM process imports this file. It is outside `commlib` and imports nothing, so that a server
that does not use the engine pays nothing for it.
"""

from contextlib import suppress

KNOWN_VERSION = "0.36"


def register() -> None:
    """Is vLLM's entry point. A vLLM that has no engines, or has this one, starts as before."""
    with suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine("commlib", __name__, "CommlibEngine")


def __getattr__(name: str) -> object:
    """Imports the engine when vLLM asks for it, and only into a vLLM whose loaders it knows."""
    if name != "CommlibEngine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    if not vllm.__version__.startswith(f"{KNOWN_VERSION}."):
        raise RuntimeError(
            f"commlib's engine knows vLLM {KNOWN_VERSION}, but this is vLLM {vllm.__version__}. "
            f"Install 'vllm=={KNOWN_VERSION}.*', or a commlib that knows this vLLM"
        )
    from commlib_vllm.engine import CommlibEngine

    return CommlibEngine
