from cupy import _streams


def ctxGetCurrent():
    return int(_streams.here.has_context)
