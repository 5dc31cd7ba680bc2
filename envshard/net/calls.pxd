cimport cython

from envshard.formats.packing cimport Buffer

@cython.final
cdef class Waiter:
    cdef object _poller
    cdef int _fd, _cpu, _count, _shared_waits
    cdef bint _was_brief
    cdef int[128] _fds, _events

    cpdef int wait(self, double timeout) except -1
    cdef int _wait_in_c(self, int milliseconds) noexcept nogil
    cpdef int fd(self, int at) except -1
    cpdef int events(self, int at) except -1

cpdef Py_ssize_t send(object sock, int fd, Buffer data) except -1
cpdef Py_ssize_t receive(object sock, int fd, Buffer data) except -2
cpdef double monotonic() noexcept
cpdef await_readable(int fd, double timeout)
cpdef int current_cpu() noexcept
