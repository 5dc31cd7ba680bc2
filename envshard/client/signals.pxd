cimport cython

cdef list _NUMBERS
cdef object _get_handler, _set_handler

@cython.final
cdef class Deferral:
    cdef readonly Py_ssize_t depth
    cdef readonly dict pending
    cdef list _handlers, _stand_ins

    cpdef begin(self)
    cpdef end(self)
    cpdef run_pending(self)
    cdef bint _have_handlers_changed(self)
