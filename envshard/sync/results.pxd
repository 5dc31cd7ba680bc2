cimport cython

from envshard.core.steps.blocks cimport Inbox, Rows
from envshard.protocol.frames cimport Frame
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, Places, copy_array, unpack_scores
from envshard.sync.infos cimport Infos

cdef Py_ssize_t _SCORE_BYTES
cdef Layout NO_LAYOUT
cdef object _NOBODY, _ARRAY

@cython.final
cdef class Store:
    cdef public object bind
    cdef object _all, _plan
    cdef Buffer _data
    cdef Layout _layout
    cdef dict _loose

    cdef put(self, Rows rows, Layout layout, Buffer data, Py_ssize_t at, list loose)
    cdef bint has_layout(self, Layout layout) except -1
    cdef object plan(self)

cdef class Results(Inbox):
    cdef readonly object owed, score_rows
    cdef readonly list ready
    cdef readonly dict errors, losses, finals
    cdef readonly Store observations
    cdef readonly Py_ssize_t count
    cdef public bint merges_infos
    cdef readonly Infos infos
    cdef object _everyone
    cdef Buffer _scores

    cpdef expect(self, list indices)
    cpdef put(self, Rows rows, Frame reply)
    cdef bint takes_in_place(self, Frame reply) except -1
    cpdef put_ending(self, Rows rows, Frame reply)
    cpdef put_restart(self, Rows rows, Frame reply)
    cpdef bint are_all_ready(self) except -1
    cpdef tuple whole_batch(self)
    @cython.locals(batch=tuple)
    cdef tuple take_whole(self, list indices, list receipts)
    cpdef tuple receipt(self, list indices)
    cpdef hand_over(self, object indices)

@cython.locals(merged=dict, pair=tuple)
cpdef object follow(object plan)
