from cupy import _streams

CUDARuntimeError = _streams.CUDARuntimeError
setDevice = _streams.set_device
deviceSynchronize = _streams.synchronize_device
eventQuery = _streams.query
streamCaptureModeGlobal, streamCaptureModeRelaxed = _streams.GLOBAL, _streams.RELAXED


def getDeviceCount():
    if not _streams.DEVICES:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return _streams.DEVICES


def getDevice():
    return _streams.here.device


def getDeviceProperties(device):
    return {"name": b"CuPy stand-in"}


def streamIsCapturing(stream):
    return _streams.queue_of(stream).capture is not None
