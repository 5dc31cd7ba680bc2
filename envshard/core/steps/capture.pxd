cimport cython
from libc.stdint cimport int64_t

from envshard.core.steps.rounds cimport Rounds
from envshard.protocol.frames cimport Frame
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, Places
from envshard.protocol.request_frames cimport RequestFrame

cdef Layout EMPTY_DICT, NO_LAYOUT

@cython.final
cdef class ColumnBuffer:
    cdef readonly list parts, firsts
    cdef readonly int64_t size
    cdef int64_t _rows, _first
    cdef Layout _layout
    cdef Buffer _records
    cdef list _loose

    cdef add_records(self, Layout layout, Buffer data, Py_ssize_t at, Py_ssize_t count, bint shrink)
    cdef add_large(self, Layout layout, list records)
    cdef add_loose(self, list loose)
    cdef _add_each(self, list each)
    @cython.locals(records=Buffer, layout=Layout)
    cpdef close(self, Layout next_layout)

@cython.final
cdef class CaptureBuffer:
    cdef readonly Rounds rounds
    cdef readonly ColumnBuffer observations, infos
    cdef readonly Buffer times
    cdef readonly dict finals, odd_scores
    cdef readonly list notes

@cython.final
cdef class Capture:
    cdef public CaptureBuffer buffer
    cdef public bint is_native
    cdef object _lock
    cdef dict _in_use

    @cython.locals(buffer=CaptureBuffer)
    cdef append(self, RequestFrame request, Buffer indices, Places places, list rows, Frame reply)
    @cython.locals(buffer=CaptureBuffer)
    cpdef note(self, object index, object note)
    @cython.locals(first=int64_t, data=Buffer, count=int64_t, shrink=bint, layout=Layout)
    cdef _append(self, CaptureBuffer buffer, Buffer indices, list rows, Frame reply)
