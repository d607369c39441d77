"""The compiled kernel: the codec, matching, routes, the wait loop and reductions."""

import sys

try:
    from commlib._kernel.native import *  # noqa: F403
except ModuleNotFoundError as error:
    if error.name != "commlib._kernel.native":
        raise
    raise ImportError(
        f"commlib's kernel has not been built for this Python beside {__file__}. Install commlib "
        "with pip, and import it from outside its source folder; or in a clone, run scripts/setup"
    ) from None

if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError("commlib needs the GIL; run Python without PYTHON_GIL=0 or -X gil=0")
