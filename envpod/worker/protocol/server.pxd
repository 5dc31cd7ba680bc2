cimport cython

from envpod.worker.calls.jobs cimport Peer
from envpod.worker.protocol.scheduler cimport Scheduler
from envshard.net.calls cimport Waiter, monotonic
from envshard.net.stream cimport Stream
from envshard.protocol.websocket cimport FrameReader

cdef int READ, WRITE
cdef double TELLING_SECONDS, _SWEEP_SECONDS

@cython.final
cdef class Server:
    cdef readonly object shard, poller
    cdef readonly dict connections
    cdef readonly Scheduler scheduler
    cdef object _control, _orders, _vitals, _ping_seconds, _ping_at

    @cython.locals(
        connection=Connection, waiter=Waiter, busy=bint, next_sweep=double,
        now=double, timeout=double, at=int,
    )
    cpdef run(self, object cpu)

cdef class Connection(Peer):
    cdef readonly object opened_at
    cdef readonly Stream stream
    cdef Server _server
    cdef int _events
    cdef object _fd

    cpdef send(self, list messages)
    @cython.locals(reader=FrameReader)
    cpdef on_ready(self, int events)
    cdef _watch(self)
