"""What the simulated GPUs have been asked to do, and which rules were broken."""

import atexit
import os
import sys
from collections import Counter

counts = Counter()
contexts = set()  # (thread name, device)
faults = []


class Violation(AssertionError):
    """Something that a GPU would answer with a hang, a crash, a stall or wrong data."""


def violation(text):
    """Noted as well as raised, so that catching it does not hide it."""
    faults.append(text)
    return Violation(text)


def check():
    if faults:
        text = "; ".join(dict.fromkeys(faults))
        faults.clear()
        raise Violation(text)


@atexit.register
def _fail_the_job():
    if faults:
        print(f"CuPy stand-in: {'; '.join(dict.fromkeys(faults))}", file=sys.stderr, flush=True)
        os._exit(70)
