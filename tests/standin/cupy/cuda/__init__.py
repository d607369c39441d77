from cupy._memory import (  # noqa: F401
    MemoryPointer,
    UnownedMemory,
    alloc_pinned_memory,
    get_allocator,
    using_allocator,
)
from cupy._streams import Device, Event, Graph, Stream, get_current_stream  # noqa: F401
from cupy.cuda import runtime  # noqa: F401
