cimport cython
from libc.stdint cimport int64_t

from envshard.core.steps.rounds cimport Rounds
from envshard.core.steps.capture cimport Capture
from envshard.protocol.frames cimport Frame
from envshard.formats.packing cimport Buffer, Places
from envshard.protocol.request_frames cimport Actions, RequestFrame


cdef class LinkState:
    cdef public list outbox
    cdef public bint owes_receipt, is_down, is_emptying, is_crowded
    cdef readonly int cpu
    cdef public double heard_at
    cdef readonly Frame reply

cdef class Inbox:
    cpdef put(self, Rows rows, Frame reply)
    cpdef object free_batch(self, list indices)

@cython.final
cdef class Owner:
    cdef readonly object kind, autoreset
    cdef readonly Inbox inbox
    cdef readonly Rounds log
    cdef public Capture capture
    cdef readonly bint truncates, resets_at_once, resets_next
    cdef readonly dict slots
    cdef readonly Buffer ended
    cdef readonly set stopped
    cdef readonly Actions actions
    cdef public bint is_unsettled
    cdef public list blocks, indices

cdef class Rows:
    cdef readonly list slots, indices
    cdef readonly Owner owner
    cdef readonly int64_t count
    cdef readonly Places places

@cython.final
cdef class Block(Rows):
    cdef readonly LinkState link
    cdef readonly list numbers, all_rows
    cdef readonly Buffer packed_indices
    cdef readonly Places all_places
    cdef readonly RequestFrame frame
    cdef readonly int64_t seq, flags
    cdef readonly object request, batch
    cdef readonly set owed
    cdef public bint is_running
    cdef dict _by_number
