cimport cython

from commlib.shm.link cimport Link
from commlib.shm.ring cimport Bell

cdef str _name(unsigned long long proof)


@cython.final
cdef class Segment:
    cdef readonly bytes address
    cdef readonly list links
    cdef object _rank, _proof, _file, _files, _seen
    cdef Bell _bell
    cdef long long _notices

    @cython.locals(pid=cython.uint, number=cython.uint, handle=cython.int)
    cpdef Link attach(self, rank, address)
    @cython.locals(e=Link)
    cpdef idle(self, double seconds)
    @cython.locals(link=Link, events=cython.longlong)
    cdef long long _events(self)
