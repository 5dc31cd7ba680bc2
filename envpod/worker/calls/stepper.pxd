cimport cython
from libc.stdint cimport uint64_t

from envpod.worker.calls.counts cimport Counts
from envpod.worker.calls.start cimport StartingState
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport PackedResult

cdef int _RESET, _STEP, _STEP_THEN_RESET, _RESTART, _SURELY_FITS
cdef dict _known_actions
cdef object Reset, PLAIN_RESET
cdef Layout EMPTY_DICT, NO_LAYOUT

cdef class Stepper:
    cdef public object instance, saver, cell
    cdef public uint64_t checksum
    cdef readonly Counts counts
    cdef readonly PackedResult result
    cdef public bint replayable, reusable, is_handed_over
    cdef public bint is_counted, is_replaying, wants_note
    cdef public Py_ssize_t count, length
    cdef public double total_reward
    cdef Py_ssize_t _begun
    cdef bint _follows_spaces, _is_noting
    cdef bytes _start, _encoded_spaces
    cdef object _observation_space, _action_space
    cdef Layout _layout, _info_layout
    cdef list _other_layouts

    cpdef object move(self, object env, object order, bint then_reset)
    cdef object _go_on(self, object env, int asked, object returned)
    cpdef object changed_spaces(self, object env)
    @cython.locals(start=StartingState)
    cdef object _call_reset(self, object env, object reset)
    cdef _after_reset(self, object env, object returned)
    @cython.locals(result=PackedResult, has_ended=bint, is_odd=bint, number=double)
    cdef bint _after_step(self, object returned) except -1
    cdef _count_ending(self)
    @cython.locals(last=PackedResult, size=Py_ssize_t)
    cdef _after_restart(self, object env, object returned)
    @cython.locals(result=PackedResult, layout=Layout, record=bytes, pieces=list)
    cdef _pack(self, object observation, object info)
    @cython.locals(record=bytes, layout=Layout)
    cdef bytes _pack_info(self, object info, Py_ssize_t beside)

cdef object _decode(bytes order)
