cimport cython

from envshard.net.calls cimport receive, send
from envshard.protocol.websocket cimport FrameReader
from envshard.formats.packing cimport Buffer, append_websocket_header

cdef Py_ssize_t _JOINED_BYTES, _COMPRESSED, BINARY

@cython.final
cdef class Stream:
    cdef readonly object socket
    cdef readonly FrameReader reader
    cdef readonly Py_ssize_t unsent
    cdef readonly bint said_goodbye
    cdef object _tls, _output, _compressor
    cdef Buffer _joined, _expanded
    cdef bint _client
    cdef readonly int fd

    @cython.locals(joined=Buffer, frame=Buffer, sent=Py_ssize_t)
    cpdef int send(self, list messages) except -1
    cpdef flush(self)
    @cython.locals(count=Py_ssize_t)
    cpdef bint fill(self) except -1
    cpdef bint next(self) except -1
    cdef _expand(self, FrameReader reader)
