cimport cython
from libc.stdint cimport uint32_t, uint64_t

@cython.final
@cython.no_gc
cdef class Buffer:
    cdef char *bytes
    cdef object _memory
    cdef readonly Py_ssize_t size, capacity

    cpdef int reserve(self, Py_ssize_t capacity) except -1
    cpdef int resize(self, Py_ssize_t size) except -1
    cpdef object view(self, Py_ssize_t at, Py_ssize_t size)
    cpdef bytes take(self, Py_ssize_t at, Py_ssize_t size)
    cpdef bint matches(self, Py_ssize_t at, bytes data) except -1
    cpdef uint64_t read(self, Py_ssize_t at, Py_ssize_t width) except? 0xDEAD
    cpdef int write(self, Py_ssize_t at, Py_ssize_t width, uint64_t number) except -1
    cpdef int append(self, object data) except -1
    cpdef int append_number(self, Py_ssize_t width, uint64_t number) except -1
    cpdef int append_from(self, Buffer source, Py_ssize_t at, Py_ssize_t size) except -1
    cpdef bint append_array(self, object value, object dtype, tuple shape) except -1
    cpdef int drop_first(self, Py_ssize_t size) except -1
    cdef inline char *checked(self, Py_ssize_t at, Py_ssize_t count, Py_ssize_t width) except NULL
    cdef inline char *grow(self, Py_ssize_t count, Py_ssize_t width) except NULL

@cython.final
@cython.no_gc
cdef class Places:
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t _first, _bound
    cdef Py_ssize_t *_rows

    cpdef int gather(self, Buffer target, Buffer source, Py_ssize_t at, Py_ssize_t width) except -1
    cpdef int scatter(self, Buffer target, Buffer source, Py_ssize_t at, Py_ssize_t width) except -1
    cpdef int scatter_endings(self, Buffer target, Buffer source, Py_ssize_t at) except -1

@cython.final
@cython.no_gc
cdef class PackedResult:
    cdef public object layout, info_layout, event, cell
    cdef public bytes record, info_record, start
    cdef public uint64_t checksum, start_checksum
    cdef char[10] _score

    cpdef bint set_score(self, double reward, bint terminated, bint truncated) except -1
    cpdef int keep_score_of(self, PackedResult other) except -1
    cpdef unshare(self)
    cpdef uint64_t extend_checksum(self, uint64_t before, list pieces) except? 0xDEAD

@cython.final
cdef class NumberPacker:
    cdef list _keys, _kinds
    cdef bytes _widths
    cdef Py_ssize_t _size

    cpdef bytes pack(self, dict value)

@cython.final
cdef class GeneratorState:
    cdef object _bits
    cdef void *_state

    cpdef tuple read(self)

cpdef int append_head(Buffer target, uint64_t seq, bytes numbers, bytes name, bytes info_name) except -1
cpdef (int, int, uint32_t, uint64_t, uint32_t, uint32_t, uint32_t) read_head(Buffer source, Py_ssize_t at)
cpdef int append_websocket_header(Buffer target, int opcode, uint64_t length, bint masked) except -1
cpdef int append_scores(Buffer target, list results) except -1
cpdef int append_records(Buffer target, list results, bint of_infos) except -1
cpdef bint has_ending(Buffer source, Py_ssize_t at, Py_ssize_t count) except -1
cpdef bytes pack_array(object value, object dtype, tuple shape)
cpdef list unpack_scalars(Buffer source, Py_ssize_t at, Py_ssize_t count, object dtype)
cpdef list unpack_arrays(Buffer source, Py_ssize_t at, Py_ssize_t count, object like)
cpdef tuple unpack_scores(Buffer source)
cpdef object copy_array(object view)
