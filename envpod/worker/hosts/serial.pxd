cimport cython

from envpod.worker.calls.host cimport Host
from envpod.worker.calls.jobs cimport Client, Job, ShardSlot
from envpod.worker.calls.runner cimport Runner
from envshard.net.calls cimport monotonic

cdef Py_ssize_t ACTIVITY, BEAT, CALL_SECONDS, CALLS, CLIENT, SLOT
cdef double CALLING, IDLE, _SLOW_SECONDS, TURN_SECONDS
cdef list _current

cdef class SerialHost(Host):
    cdef object _heartbeat, _clock
    cdef list _unwanted
    cdef double[::1] _vitals
    cdef double _now, _deadline

    @cython.locals(client=Client, job=Job, began=double, replies=list, done=list)
    cpdef take_turn(self, list jobs)
    cpdef bint tidy(self) except -1
    @cython.locals(slot=ShardSlot, runner=Runner, at=Py_ssize_t, now=double, swaps_torch=bint, after=double, done=list)
    cdef list _run_calls(self, Job job, bint has_replies)
    cdef double _time(self) except? -1
