# cython: nonecheck=True
"""calls.py in C. TLS, and a system without epoll, still go through Python."""

cimport cython
from cpython cimport time
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.errno cimport EAGAIN, EINTR, errno
from libc.math cimport ceil

import select
import ssl

cdef extern from *:
    """
    #include <sched.h>
    #include <sys/socket.h>
    #ifndef MSG_NOSIGNAL
    #define MSG_NOSIGNAL 0
    #endif
    #ifdef __linux__
    #include <sys/epoll.h>
    static int wait_ready(int poller, int milliseconds, int cpu, int *fds, int *events) {
        struct epoll_event ready[128];
        cpu_set_t allowed, own;
        int binds = cpu >= 0 && cpu < CPU_SETSIZE && milliseconds
            && !sched_getaffinity(0, sizeof allowed, &allowed) && CPU_ISSET(cpu, &allowed);
        if (binds) {
            CPU_ZERO(&own);
            CPU_SET(cpu, &own);
            sched_setaffinity(0, sizeof own, &own);
        }
        int count = epoll_wait(poller, ready, 128, milliseconds), error = errno;
        if (binds) sched_setaffinity(0, sizeof allowed, &allowed);
        for (int at = 0; at < count; at++) {
            fds[at] = ready[at].data.fd;
            events[at] = ready[at].events & 0xFFFF;
        }
        errno = error;
        return count;
    }
    #else
    #define wait_ready(poller, milliseconds, cpu, fds, events) (errno = ENOSYS, -1)
    #define sched_getcpu() (-1)
    #endif
    """
    int sched_getcpu() nogil
    int sched_yield() nogil
    const int MSG_NOSIGNAL
    ssize_t c_send "send" (int fd, const void *data, size_t size, int flags)
    ssize_t c_recv "recv" (int fd, void *data, size_t size, int flags)
    int wait_ready(int poller, int milliseconds, int cpu, int *fds, int *events) nogil

cdef extern from "poll.h":
    const short POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd *fds, unsigned long count, int milliseconds) nogil

cdef double LINGER_SECONDS = 0.0002, YIELDED_SECONDS = 0.000025

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
NO_SIGNAL = MSG_NOSIGNAL


cpdef double monotonic() noexcept:
    return time.monotonic()


cpdef Py_ssize_t send(object sock, int fd, Buffer data) except -1:
    cdef ssize_t count
    if fd >= 0:
        count = c_send(fd, data.bytes, data.size, MSG_NOSIGNAL)
        return max(count, 0)
    try:
        return sock.send(data.view(0, data.size))
    except OSError:
        return 0


cpdef Py_ssize_t receive(object sock, int fd, Buffer data) except -2:
    cdef Py_ssize_t count, spare = data.capacity - data.size
    if fd < 0:
        try:
            count = sock.recv_into(data.view(data.size, spare))
        except WOULD_BLOCK:
            return -1
    else:
        count = c_recv(fd, data.bytes + data.size, spare, 0)
        if count < 0 and errno in (EAGAIN, EINTR):
            return -1
        if count < 0:
            PyErr_SetFromErrno(OSError)
    data.resize(data.size + count)
    return count


cpdef await_readable(int fd, double timeout):
    cdef pollfd one = pollfd(fd, POLLIN, 0)
    cdef int milliseconds = <int>ceil(1000 * max(0, timeout))
    with nogil:
        poll(&one, 1, milliseconds)


cpdef int current_cpu() noexcept:
    return sched_getcpu()


@cython.final
cdef class Waiter:
    def __cinit__(self, poller, cpu=None):
        self._poller, self._cpu = poller, -1 if cpu is None else cpu
        self._fd = poller.fileno() if type(poller) is getattr(select, "epoll", None) else -1

    cpdef int wait(self, double timeout) except -1:
        cdef int count = 0, milliseconds = <int>ceil(1000 * min(timeout, 3600))
        if self._fd < 0:
            for fd, events in self._poller.poll(timeout, 128)[:128]:
                self._fds[count], self._events[count] = fd, events
                count += 1
        else:
            with nogil:
                count = self._wait_in_c(milliseconds)
        if count < 0 and errno != EINTR:
            PyErr_SetFromErrno(OSError)
        self._count = max(count, 0)
        if count < 0:
            PyErr_CheckSignals()
        return self._count

    cdef int _wait_in_c(self, int milliseconds) noexcept nogil:
        """Going to sleep on a CPU and waking there cost more than a cheap step. So a worker whose
        last request came at once polls briefly for the next, unless the trainer wants its CPU.
        """
        cdef double began, now, before
        cdef int count, is_at_home = self._cpu >= 0 and sched_getcpu() == self._cpu
        if self._cpu < 0 or not milliseconds:
            return wait_ready(self._fd, milliseconds, -1, self._fds, self._events)
        if self._shared_waits and is_at_home:  # The trainer shares this CPU, so do not bind.
            self._shared_waits = self._shared_waits - 1
            return wait_ready(self._fd, milliseconds, -1, self._fds, self._events)
        began = now = time.monotonic()
        count, self._shared_waits = wait_ready(self._fd, 0, -1, self._fds, self._events), 0
        while not count and is_at_home and self._was_brief and now < began + LINGER_SECONDS:
            sched_yield()
            before, now = now, time.monotonic()
            count = wait_ready(self._fd, 0, -1, self._fds, self._events)
            if now > before + YIELDED_SECONDS:  # Another process has run on this CPU.
                self._shared_waits = 64
                break
        if not count:
            count = wait_ready(self._fd, milliseconds, self._cpu, self._fds, self._events)
        self._was_brief = time.monotonic() < began + LINGER_SECONDS
        return count

    cpdef int fd(self, int at) except -1:
        if not 0 <= at < self._count:
            raise IndexError(at)
        return self._fds[at]

    cpdef int events(self, int at) except -1:
        self.fd(at)
        return self._events[at]
