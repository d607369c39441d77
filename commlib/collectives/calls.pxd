cimport cython

from commlib.collectives cimport task as tasks
from commlib.collectives.task cimport Shared, Task
from commlib.runtime.operation cimport Call


cdef Task _new_task(
    Call call, Shared shared, str name, prepare, timeout, bint check, label, bint blocking
)
cpdef run(Call call, tuple arguments)
