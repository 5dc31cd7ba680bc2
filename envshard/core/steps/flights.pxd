cimport cython
from libc.stdint cimport int64_t

from envshard.core.steps.blocks cimport Block, Owner, LinkState, Rows
from envshard.protocol.frames cimport Frame, is_frame, stamp, to_messages
from envshard.formats.packing cimport Buffer, Places, has_ending
from envshard.protocol.request_frames cimport Actions, RequestFrame

cdef int64_t ANNOUNCE, SHARED, THEN_RESET


@cython.final
cdef class Flights:
    cdef public bint needs_plan
    cdef object _control
    cdef dict _blocks
    cdef int64_t _last_seq
    cdef Actions _single

    cpdef step(self, Owner owner, list indices, object actions=*)
    cpdef reset(self, Owner owner, dict resets)
    cpdef send(self, Block block, object request, bint announce)
    @cython.locals(block=Block, reply=Frame, rows=Rows, places=Places, owner=Owner)
    cpdef receive(self, LinkState link, Buffer data, Py_ssize_t at, Py_ssize_t stop)
    @cython.locals(block=Block)
    cpdef Block find(self, LinkState link, object seq)
    cpdef object take(self, Block block, Py_ssize_t row)
    @cython.locals(block=Block, blocks=list, actions=Actions, ended=Buffer, is_same=bint)
    cdef _advance(self, Owner owner, list indices, int flags)
    cdef _launch(self, Block block, int flags)
    cdef _land(self, Block block)
    cdef _cross_off(self, Block block, list rows)

cpdef list take_messages(LinkState link)
@cython.locals(is_as_long=bint)
cdef bint _is_whole(Block block, Frame reply) except -1
@cython.locals(owner=Owner, link=LinkState, minds_endings=bint)
cdef bint _is_plain(Block block, Frame reply) except -1
@cython.locals(owner=Owner)
cdef _note(Block block, Rows rows, Places places, list answered, Frame reply)
