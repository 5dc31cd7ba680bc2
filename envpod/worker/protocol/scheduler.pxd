cimport cython
from libc.stdint cimport int64_t

from envpod.worker.calls.counts cimport Counts
from envpod.worker.calls.host cimport Host
from envpod.worker.calls.jobs cimport Client, Job, Peer
from envshard.protocol.frames cimport Frame, is_frame
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer

cdef int64_t _SPARE_JOBS
cdef object PLAIN_RESET
cdef Layout NO_LAYOUT


@cython.final
cdef class Scheduler:
    cdef object _on_items, _capacity
    cdef Host _host
    cdef readonly Counts counts
    cdef list _waiting

    @cython.locals(client=Client, request=Frame, job=Job)
    cpdef receive(self, Peer peer, Buffer data, Py_ssize_t at, Py_ssize_t stop)
    @cython.locals(job=Job)
    cpdef list ask(self, Client client, object request)
    cpdef answer(self, Client client, list replies)
    @cython.locals(client=Client, at=Py_ssize_t, is_untidy=bint)
    cpdef bint work(self) except -1
    @cython.locals(client=Client)
    cdef list _admit(self, Job job, list slots, list orders, bytes numbers)
    @cython.locals(client=Client, at=Py_ssize_t)
    cdef Py_ssize_t _next_turn(self) except -2

@cython.locals(orders=list, ops=bytes, op=cython.uchar, row=Py_ssize_t)
cdef list _orders(Frame request)
