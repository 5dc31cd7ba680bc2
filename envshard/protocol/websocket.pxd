cimport cython

from envshard.formats.packing cimport Buffer

cdef Py_ssize_t _FIRST_SIZE, _KEPT_SIZE, _BINARY, _LIMIT

@cython.final
cdef class FrameReader:
    cdef readonly Buffer input
    cdef public Buffer data
    cdef readonly Py_ssize_t opcode
    cdef public Py_ssize_t at, stop
    cdef Buffer _fragments
    cdef Py_ssize_t _start
    cdef bint _masked, _is_final

    cpdef int make_space(self) except -1
    cpdef bint next(self) except -1
    @cython.locals(
        input=Buffer, at=Py_ssize_t, first=Py_ssize_t, second=Py_ssize_t, width=Py_ssize_t,
        length=cython.ulonglong,
    )
    cdef bint _next_frame(self) except -1

@cython.locals(number=cython.ulonglong, each=Py_ssize_t)
cdef unsigned long long _read_length(Buffer source, Py_ssize_t at, Py_ssize_t width) except? 0
