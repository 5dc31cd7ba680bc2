cimport cython

from envshard.core.steps.blocks cimport Rows
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, copy_array
from envshard.formats.plans cimport follow
from envshard.protocol.frames cimport Frame

cdef Layout NO_LAYOUT
cdef object _copy

@cython.final
cdef class Observations:
    cdef public object bind
    cdef readonly object shared
    cdef Py_ssize_t _count
    cdef object _all, _plan
    cdef Buffer _data
    cdef Layout _layout
    cdef dict _loose, _batches

    @cython.locals(layout=Layout)
    cdef put(self, Rows rows, Frame reply)
    cdef object free_batch(self, list indices)
    @cython.locals(batches=list)
    cpdef object whole(self)
