cimport cython
from libc.stdint cimport uint64_t

from envpod.worker.calls.budget cimport Budget
from envpod.worker.calls.stepper cimport Stepper
from envshard.net.calls cimport monotonic
from envshard.formats.packing cimport PackedResult

cdef frozenset _ASKED


cdef class Runner(Stepper):
    cdef object _served, _module_states
    cdef Budget _snapshot_budget, _note_budget
    cdef bint _is_ready, _is_continued, _is_spare, _is_eager
    cdef Py_ssize_t _untimed, _untimed_left

    @cython.locals(began=double, checksum=uint64_t, count=Py_ssize_t)
    cpdef object run(self, object order, bint then_reset)
    cdef object _with_snapshot(self, object reply, object order, double began)
    @cython.locals(seconds=double, count=Py_ssize_t, is_due=bint, is_quick=bint)
    cdef bint _is_due(self, double began, Py_ssize_t size, bint is_reset) except -1
