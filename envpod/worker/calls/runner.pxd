cimport cython
from libc.stdint cimport uint64_t

from envpod.worker.calls.stepper cimport Stepper
from envshard.net.calls cimport monotonic
from envshard.formats.packing cimport PackedResult

cdef frozenset _ASKED


cdef class Runner(Stepper):
    cdef object _snapshots, _problem, _blobs
    cdef bint _saves_always
    cdef double _seconds_left
    cdef Py_ssize_t _entries_left, _bytes_left

    @cython.locals(began=double, checksum=uint64_t, count=Py_ssize_t)
    cpdef object run(self, object order, bint then_reset)
    cdef object _with_snapshot(self, object reply, object order, double began)
    cdef bint _is_due(self, double began, Py_ssize_t size) except -1
