cimport cython
from libc.stdint cimport int64_t, uint64_t

from envpod.worker.calls.runner cimport Runner
from envshard.protocol.frames cimport Frame, to_messages, write_reply
from envshard.formats.packing cimport Buffer, PackedResult

cdef int64_t _LARGEST_FRAME, ALONE, ANNOUNCE, THEN_RESET

cdef class Peer:
    cdef public Client client
    cdef public bint congested

    cpdef send(self, list messages)

@cython.final
cdef class ShardSlot:
    cdef readonly int64_t number, width
    cdef public int64_t seq
    cdef readonly Runner runner
    cdef public object reply, kept
    cdef public bint closed, in_call, slow

@cython.final
cdef class Client:
    cdef public object secret, name, newest_slot, held, expires, chances, load, mapped
    cdef public Peer peer
    cdef public list jobs
    cdef readonly int64_t mark
    cdef readonly dict slots
    cdef public bint has_read_load, missed_load, is_waiting
    cdef public bytes last_numbers
    cdef public list last_slots
    cdef Frame request

    cpdef send(self, list replies)
    cdef list find(self, Frame request)

@cython.final
@cython.freelist(4)
cdef class Job:
    cdef readonly Client client
    cdef readonly list slots, orders, cells
    cdef readonly bint announce, then_reset, alone
    cdef public Py_ssize_t next
    cdef int64_t _seq
    cdef bytes _numbers

    @cython.locals(slot=ShardSlot, at=Py_ssize_t, seq=int64_t, others=list)
    cdef list admit(self, list slots, list orders, bytes numbers)
    @cython.locals(slot=ShardSlot, replies=list, results=list, is_whole=bint)
    cpdef list replies(self, list slots)
    @cython.locals(size=Py_ssize_t, half=Py_ssize_t, whole=Buffer)
    cdef _add_frames(self, list replies, bytes numbers, list results)
