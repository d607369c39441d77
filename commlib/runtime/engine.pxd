cimport cython

from commlib cimport primitives
from commlib.primitives cimport Lock
from commlib.core.rank cimport Rank
from commlib.core.state cimport Group, Message, Peer
from commlib.runtime.driver cimport Driver
from commlib.runtime.operation cimport Call, Operation, Room
from commlib.wire.unpacking cimport Destination

cdef int _SPINS, _FEW_SPINS, _SWEEP_EVERY
cdef double _SHORT_WAIT_SECONDS, _YIELD_SECONDS, _PARKING_SECONDS


@cython.final
cdef class Engine:
    cdef readonly object backend, rank, size, gpu, alarm
    cdef readonly long long limit
    cdef public double timeout
    cdef readonly bint threaded
    cdef readonly Rank core
    cdef readonly Driver driver
    cdef public bint gpu_in_use, has_natives, has_raised, handed_over, dozing
    cdef public long long closing, calls
    cdef public object background_thread
    cdef readonly dict waiters, claims
    cdef readonly long long polls
    cdef long long _spins
    cdef double _next_parking
    cdef Lock _lock

    cpdef check(self, Group group=*)
    cpdef check_thread(self)
    cpdef begin(self)
    cpdef commit(self)
    cpdef submit(self, Operation send)
    cpdef post(self, Operation receive)
    cpdef accept(self, Operation receive, Message message, Destination destination, list scalars, Room room)
    cdef bint _is_offered(self, Operation receive, Message message)
    @cython.locals(
        driver=Driver, spins=cython.longlong, progress=cython.longlong, over=bint, late=bint,
        sleeps=bint,
        start=double, now=double, moved_at=double,
    )
    cpdef bint wait(self, Call call, Operation operation, double seconds)
    cpdef bint step(self, Call call, bint may_block)
    cpdef poll(self, Operation awaited, bint everything, bint sleeps=*)
    @cython.locals(now=double)
    cdef _park(self)
    @cython.locals(operation=Operation)
    cpdef work(self, Call call, bint may_block)
    cdef _fill(self, Call call, Operation operation, bint may_block)
    cpdef collect(self, Call call, Operation operation)
    cpdef bint try_claim(self, Call call, Operation operation)
    cpdef claim(self, Call call, Operation operation)
    cdef _deliver_once(self, Call call, Operation operation, bint waiter)
    @cython.locals(driver=Driver, core=Rank)
    cpdef pause(self, double now, double quiet, double most, bint sleeps)
    cpdef hand_over(self, Operation operation)
    cpdef wake(self)
