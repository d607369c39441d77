cdef dict _MODULES, _imported

cdef _module(name)
cpdef tuple current()
cpdef bint differ(modes)
