cimport cython

from envshard.core.steps.blocks cimport Rows
from envshard.formats.layouts cimport Layout
from envshard.formats.packing cimport Buffer, copy_array
from envshard.protocol.frames cimport Frame

cdef Layout NO_LAYOUT
cdef int _EMPTY, _LOOSE, _MOST_KINDS
cdef object _zeros, _copyto

@cython.final
cdef class Group:
    cdef readonly int kind
    cdef readonly Layout layout
    cdef readonly Buffer data, marks
    cdef readonly object view

@cython.final
cdef class Key:
    cdef readonly object name, mask_name, layout
    cdef readonly list sources, inner
    cdef readonly bint is_numeric

@cython.final
cdef class Infos:
    cdef Py_ssize_t _count
    cdef Buffer _kinds, _no_marks
    cdef object _kind_array, _everywhere
    cdef dict _groups, _by_kind, _loose, _keys

    @cython.locals(layout=Layout, group=Group, other=tuple)
    cpdef put(self, Rows rows, Frame reply)
    @cython.locals(found=list, places=dict, own=list, at=Py_ssize_t, kind=int, layout=Layout, source=Buffer, data=Buffer)
    cpdef list decoded(self, list indices, object on_repr)
    @cython.locals(listed=bytes, order=bytes, keys=list, is_one_kind=bint)
    cpdef dict merged(self, list indices)
    @cython.locals(group=Group)
    cpdef put_record(self, Py_ssize_t index, bytes name, bytes record)
    cdef Group _group(self, Layout layout)

@cython.locals(key=Key, merged=dict)
cdef dict _merge_alike(list keys, object rows, object everywhere)
@cython.locals(key=Key, merged=dict)
cdef dict _merge_mixed(list keys, object rows, dict masks)
cdef object _numbers(Key key, object rows, dict masks)
