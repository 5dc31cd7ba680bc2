cimport cython
from libc.stdint cimport int64_t

from envshard.protocol.frames cimport Frame
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, Places
from envshard.protocol.request_frames cimport RequestFrame

cdef int64_t _NUMBER_BYTES, _SCORE_BYTES, _START_BYTES, _ROW_BYTES
cdef Layout NO_LAYOUT


cdef class Rounds:
    cdef public int64_t position, size, rounds, most_bytes, most_rounds, record_count
    cdef readonly Buffer indices, ops, scores, checksums, starts, begun, records
    cdef readonly dict resets
    cdef readonly list gaps, actions
    cdef readonly Layout layout

    @cython.locals(data=Buffer, count=int64_t, layout=Layout)
    cdef append(self, RequestFrame request, Buffer indices, Places places, list rows, Frame reply)
    cdef bint is_full(self) except -1
    @cython.locals(at=Py_ssize_t)
    cdef _append_rest(self, RequestFrame request, list rows)
    @cython.locals(starts=Buffer)
    cpdef tuple start_at(self, int64_t at)
    @cython.locals(starts=Buffer, at=int64_t)
    cdef _append_starts(self, Frame reply)
