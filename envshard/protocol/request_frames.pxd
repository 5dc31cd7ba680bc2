cimport cython
from libc.stdint cimport int64_t

from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, Places, append_head

cdef int64_t _LARGEST_ACTIONS
cdef Layout NO_LAYOUT


@cython.final
cdef class Actions:
    cdef readonly int64_t count, size
    cdef readonly Layout layout
    cdef readonly Buffer records
    cdef readonly list loose
    cdef readonly dict resets
    cdef object _dtype
    cdef tuple _shape
    cdef Layout _array_layout

    cpdef bint load_array(self, object batch) except -1
    cdef bint load_alike(self, object batch) except -1
    cpdef bint is_too_large(self) except -1

@cython.final
cdef class RequestFrame:
    cdef readonly bytes numbers
    cdef readonly int64_t count, ops_at
    cdef readonly Buffer data
    cdef readonly Layout layout
    cdef readonly list loose
    cdef readonly dict listed
    cdef list _rows
    cdef Places _places

    @cython.locals(data=Buffer, layout=Layout)
    cpdef write(self, Actions actions, Buffer ended, Places places, tuple shared=*)
    cdef _write_tail(self, Actions actions, tuple shared)
