cimport cython

from envshard.formats.packing cimport Buffer, NumberPacker, pack_array, unpack_arrays, unpack_scalars

cdef object _ARRAY

cdef class Layout:
    cdef public bytes name, header
    cdef readonly Py_ssize_t width, texts
    cdef readonly object kind

    cpdef bytes pack(self, object value)
    cpdef bint split(self, object value, list pieces) except -1
    cpdef encode(self, object value, list pieces)
    cpdef list unpack(self, Buffer data, Py_ssize_t at, Py_ssize_t count)
    cpdef object unpack_one(self, Buffer data, Py_ssize_t at)

cdef class Text(Layout):
    cdef readonly object dtype

    cpdef object unpack_one(self, Buffer data, Py_ssize_t at)
    cpdef bytes pack(self, object value)
    cpdef encode(self, object value, list pieces)

cdef class Leaf(Layout):
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef tuple _strides

cdef class Array(Leaf):
    cdef object _like

    @cython.locals(is_whole=bint)
    cpdef bint split(self, object value, list pieces) except -1
    cpdef encode(self, object value, list pieces)
    cpdef bytes pack(self, object value)
    cpdef list unpack(self, Buffer data, Py_ssize_t at, Py_ssize_t count)

cdef class Scalar(Leaf):
    cpdef bytes pack(self, object value)
    cpdef list unpack(self, Buffer data, Py_ssize_t at, Py_ssize_t count)

cdef class Number(Leaf):
    cdef object _to_bytes, _from_bytes

    cpdef object unpack_one(self, Buffer data, Py_ssize_t at)
    cpdef encode(self, object value, list pieces)
    cpdef bytes pack(self, object value)

cdef class Tuple(Layout):
    cdef readonly list parts
    cdef list _offsets
    cdef bytes _head

    @cython.locals(part=Layout)
    cpdef object unpack_one(self, Buffer data, Py_ssize_t at)
    @cython.locals(part=Layout, at=Py_ssize_t)
    cpdef encode(self, object value, list pieces)
    cpdef bytes pack(self, object value)
    @cython.locals(part=Layout, at=Py_ssize_t)
    cpdef bint split(self, object value, list pieces) except -1

cdef class Dict(Tuple):
    cdef readonly list keys
    cdef NumberPacker _numbers
    cdef list _encoded_keys

    @cython.locals(part=Layout, index=Py_ssize_t)
    cpdef object unpack_one(self, Buffer data, Py_ssize_t at)
    @cython.locals(part=Layout, at=Py_ssize_t)
    cpdef encode(self, object value, list pieces)
    @cython.locals(given=dict, part=Layout, at=Py_ssize_t)
    cpdef bint split(self, object value, list pieces) except -1
    cpdef bytes pack(self, object value)

cdef bint _is_short_text(object value) except -1
