cimport cython

from envshard.core.steps.blocks cimport LinkState
from envshard.core.steps.flights cimport Flights, take_messages
from envshard.net.calls cimport Waiter, await_readable, current_cpu, monotonic
from envshard.net.stream cimport Stream
from envshard.protocol.websocket cimport FrameReader

cdef int READ, WRITE
cdef long _pid

cdef class Driver:
    cdef public object core, timeout, poller, _posted, _reported_keys, _warnings
    cdef public Flights flights
    cdef public Waiter waiter
    cdef public bint closed
    cdef public double wake_at
    cdef public long _opener
    cdef readonly object source, options
    cdef object _startup, _dialer, _recorder, _woken, _waker
    cdef dict _streams, _by_fd
    cdef set _writing

    cpdef check_open(self)
    cpdef flush(self)
    @cython.locals(last=int)
    cdef flush_steps(self, double patience)
    @cython.locals(at=int, found=tuple)
    cpdef handle(self, int count)
    cpdef show_warnings(self)
    @cython.locals(reader=FrameReader)
    cdef _transfer(self, LinkState link, Stream stream, int events)
    @cython.locals(link=LinkState, beside=LinkState, stream=Stream, cpu=int, last=int)
    cdef int _send(self) except -2
    cdef int _write(self, LinkState link, Stream stream) except -2
