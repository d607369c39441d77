cimport cython

from commlib.runtime.engine cimport Engine
from commlib.runtime.operation cimport Call, Operation
from commlib.runtime.view cimport GroupView


cdef class Task(Operation):
    cdef readonly object shared, rank, size
    cdef readonly GroupView view
    cdef public object horizon, label
    cdef object _number, _modes, _collective, _steps
    cdef list _waiting
    cdef Py_ssize_t _unfinished

    @cython.locals(engine=Engine)
    cpdef bint advance(self, Call call, bint may_block)
    @cython.locals(operation=Operation)
    cdef bint _can_resume(self, Call call)
    cdef _quitter(self)
    cdef _result_of(self, Operation operation)
    cpdef deliver(self, bint waiter)
