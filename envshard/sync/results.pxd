cimport cython

from envshard.core.steps.blocks cimport Inbox, Rows
from envshard.protocol.frames cimport Frame, decoded_record
from envshard.formats.packing cimport Buffer, Places, unpack_scores
from envshard.sync.infos cimport Infos
from envshard.sync.observations cimport Observations

cdef Py_ssize_t _SCORE_BYTES
cdef object _NOBODY

cdef class Results(Inbox):
    cdef readonly object owed, score_rows
    cdef readonly list ready
    cdef readonly dict errors, losses, finals
    cdef readonly Observations observations
    cdef readonly Py_ssize_t count
    cdef public bint slots_are_rows, merges_infos
    cdef public object on_repr
    cdef Infos _final_infos
    cdef readonly Infos infos
    cdef object _everyone
    cdef Buffer _scores

    cpdef expect(self, list indices)
    cpdef put(self, Rows rows, Frame reply)
    cpdef object free_batch(self, list indices)
    cpdef put_ending(self, Rows rows, Frame reply)
    cpdef put_restart(self, Rows rows, Frame reply)
    cpdef bint are_all_ready(self) except -1
    @cython.locals(count=Py_ssize_t, merged=dict, decoded=list, finals=dict, losses=dict)
    cpdef dict info(self, list indices, bint is_whole)
    cpdef tuple take_whole(self, list indices, list receipts)
    cpdef tuple receipt(self, list indices)
    cpdef hand_over(self, object indices)
    cdef dict _final(self, tuple final)
    @cython.locals(
        count=Py_ssize_t, first=Py_ssize_t, row=Py_ssize_t, earlier=Py_ssize_t, infos=Infos, merged=dict, final=tuple, items=list
    )
    cdef dict _merged(self, list indices)
    cdef _put_events(self, Rows rows, Frame reply)
