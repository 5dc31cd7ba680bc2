cimport cython
from libc.stdint cimport int64_t, uint64_t

from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, PackedResult, append_head, append_records, append_scores, read_head

cdef int64_t _MARK, _FLAGS, _SEQ, _STARTS, _HEADER_BYTES
cdef int64_t _NUMBER_BYTES, _SCORE_BYTES, _START_BYTES, _LARGE_RECORD
cdef uint64_t _MAX_SEQ
cdef Layout EMPTY_DICT, NO_LAYOUT

@cython.final
cdef class Frame:
    cdef readonly Buffer data
    cdef readonly Layout layout, info_layout
    cdef readonly int64_t count, seq, flags, numbers_at, records_at, ops_at
    cdef readonly int64_t scores_at, checksums_at, starts_at, starts_size, infos_at
    cdef readonly list loose, other_infos, events
    cdef readonly dict listed
    cdef readonly tuple shared
    cdef public object batch
    cdef int64_t _at, _stop

    cpdef read_request(self, Buffer data, int64_t at, int64_t stop)
    @cython.locals(start=int64_t, other=tuple)
    cpdef read_reply(self, Buffer data, int64_t at, int64_t stop)
    cpdef bytes numbers(self)
    @cython.locals(seq=uint64_t, size=int64_t, info_size=int64_t)
    cdef _read_head(self, Buffer data, int64_t at, int64_t stop)
    @cython.locals(at=int64_t)
    cdef Layout _read_layout(self, int64_t size, Layout last)
    cdef int64_t _skip(self, int64_t size) except -1
    cdef _check_loose(self, list loose, Layout layout)

cpdef bint is_frame(Buffer data, Py_ssize_t at, Py_ssize_t stop) except -1
cpdef list to_messages(list items)
cpdef stamp(Buffer frame, uint64_t seq, int flags)
cpdef append_start(Buffer frame, Py_ssize_t row, bytes start, uint64_t checksum)

@cython.locals(
    result=PackedResult, row_bytes=int64_t, layout=Layout, info_layout=Layout, begun=list, events=list, others=list, tail=bytes, frame=Buffer, at=Py_ssize_t, has_infos=bint, is_shared=bint
)
cpdef object write_reply(uint64_t seq, bytes numbers, list results)

@cython.locals(result=PackedResult, lead=Py_ssize_t)
cdef Layout _usual_info_layout(list results)
@cython.locals(result=PackedResult)
cdef bint _are_all_shared(list results) except -1

cpdef Layout other_layout(bytes name, bytes record)
@cython.locals(layout=Layout, data=Buffer)
cpdef object decoded_record(bytes name, bytes record, object on_repr)
