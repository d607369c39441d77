from cupy._memory import MemoryPointer, UnownedMemory, alloc_pinned_memory  # noqa: F401
from cupy._streams import Device, Event, Graph, Stream, get_current_stream  # noqa: F401
from cupy.cuda import runtime  # noqa: F401
