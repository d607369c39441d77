cimport cython

from commlib.core.state cimport Peer
from commlib.runtime cimport notes
from commlib.runtime cimport receive as receives
from commlib.runtime cimport send as sends
from commlib.runtime.engine cimport Engine
from commlib.runtime.operation cimport Call, Operation
from commlib.runtime.view cimport GroupView
from commlib.wire cimport packing, tree

cdef long long _MAX_TAG, _VAST


cdef class Shared:
    cdef readonly GroupView view
    cdef readonly dict plans, reshard_plans
    cdef public object host
    cdef public bint host_opened


cdef class Task(Operation):
    cdef readonly Shared shared
    cdef readonly Py_ssize_t rank, size
    cdef readonly GroupView view
    cdef public object horizon, label
    cdef object _modes, _steps, _abandoned
    cdef readonly object collective
    cdef public double seconds
    cdef list _waiting, _started
    cdef long long _number
    cdef Py_ssize_t _unfinished

    cdef Task set_up_task(self, Shared shared, str name, collective, bint blocking, label)
    cpdef Peer peer_at(self, Py_ssize_t rank)
    cpdef Operation send(self, obj, Py_ssize_t dst, long long tag=*)
    cpdef Operation receive(self, Py_ssize_t src, out=*, long long tag=*)
    cpdef list trade(self, bytes data, Py_ssize_t dst, Py_ssize_t src)
    @cython.locals(engine=Engine)
    cpdef bint advance(self, Call call, bint may_block)
    @cython.locals(operation=Operation)
    cdef bint _can_resume(self, Call call)
    cdef _obstacle(self)
    cdef Operation _noted(self, Operation operation)
    cdef _resume(self)
    cdef _result_of(self, Operation operation)
    cdef _end(self, error, bint in_step)
    cpdef deliver(self, bint waiter)
    cpdef run(self, Call call)


@cython.locals(task=Task)
cpdef Task new_task(Shared shared, str name, collective, bint blocking, label)
