cimport cython

from commlib.runtime.engine cimport Engine
from commlib.runtime.operation cimport Call, Operation
from commlib.runtime.view cimport GroupView

cdef _collect(Call call, GroupView view, Operation operation)
cdef _result(Call call, GroupView view, Operation operation)
cdef bint _is_over(Engine engine, Operation operation)

@cython.locals(view=GroupView, operation=Operation)
cpdef wait(Call call, tuple arguments)
@cython.locals(view=GroupView, operation=Operation)
cpdef bint done(Call call, tuple arguments)
@cython.locals(view=GroupView)
cdef set _other_engines(list pairs, Engine engine)
@cython.locals(view=GroupView, operation=Operation)
cdef bint _any_over(list pairs)
@cython.locals(view=GroupView, operation=Operation, pairs=list)
cpdef list wait_any(Call call, tuple arguments)
