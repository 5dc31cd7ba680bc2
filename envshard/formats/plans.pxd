cimport cython

cdef object _ARRAY

@cython.locals(merged=dict, pair=tuple)
cpdef object follow(object plan, object copy)
