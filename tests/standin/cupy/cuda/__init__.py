from cupy._memory import (  # noqa: F401
    MemoryPointer,
    UnownedMemory,
    alloc_pinned_memory,
    get_allocator,
    using_allocator,
)
from cupy._streams import (  # noqa: F401
    Device,
    Event,
    ExternalStream,
    Graph,
    Stream,
    get_current_stream,
)
from cupy.cuda import driver, runtime  # noqa: F401
