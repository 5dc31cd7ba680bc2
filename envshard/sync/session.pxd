cimport cython

from envshard.core.steps.blocks cimport Owner
from envshard.client.driver cimport Driver
from envshard.client.signals cimport Deferral
from envshard.sync.results cimport Results
from envshard.net.calls cimport monotonic

cdef Deferral deferral
cdef object get_ident
cdef double _FOREVER, _BRIEF_SECONDS

@cython.final
cdef class BlockingSession:
    cdef readonly Driver driver
    cdef readonly object core
    cdef readonly Py_ssize_t uses
    cdef readonly bint is_polling
    cdef public double waited_seconds
    cdef object _lock, _acquire, _release, _progress, _main_thread, _idle_thread
    cdef set _inside
    cdef Py_ssize_t _followers
    cdef bint _has_flushed, _was_brief

    cdef object _enter(self)
    cdef _leave(self, object thread)
    @cython.locals(results=Results, driver=Driver, began=double, is_alone=bint)
    cpdef tuple step(self, Owner owner, list indices, object actions, object load, list receipts)
    @cython.locals(
        driver=Driver, began=double, now=double, deadline=double, left=double, expired=bint,
        is_done=bint,
    )
    cdef bint _wait(self, object done, Results results, double timeout) except -1
    @cython.locals(count=int)
    cdef _poll(self, double timeout)
