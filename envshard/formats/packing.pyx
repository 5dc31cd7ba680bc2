# cython: nonecheck=True
"""packing.py in C. It takes a pointer only from `checked` or `grow`, which check every length."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcmp, memcpy, memmove, memset

import ctypes

import numpy as np
import xxhash

cdef extern from "Python.h":
    const Py_ssize_t PY_SSIZE_T_MAX

cdef extern from "numpy/arrayobject.h":
    """
    #if NPY_BYTE_ORDER != NPY_LITTLE_ENDIAN
    #error "numbers are copied as they travel, which is little-endian"
    #endif
    """
    object PyArray_Scalar(void *source, cnp.dtype dtype, void *base)
    void PyArray_ScalarAsCtype(object scalar, void *target)

cnp.import_array()

MARK = 0xC1
SCORE = np.dtype([("reward", "<f8"), ("terminated", "?"), ("truncated", "?")])

cdef enum:
    SCORE_BYTES = 10
    SMALL_BYTES = 4096

cdef object hash_once = xxhash.xxh3_64_intdigest, new_hash = xxhash.xxh3_64
cdef char nothing

# Calling xxHash through Python costs more than hashing a small row, so its C function is called
# directly wherever the package exports that.
ctypedef uint64_t (*Hash)(const char *data, size_t size, uint64_t seed) noexcept
_exported = getattr(ctypes.CDLL(xxhash._xxhash.__file__), "XXH3_64bits_withSeed", None)
cdef Hash hash_in_c = <Hash><size_t>(ctypes.cast(_exported, ctypes.c_void_p).value or 0)


@cython.final
@cython.no_gc
cdef class Buffer:
    def __cinit__(self, Py_ssize_t size=0):
        self.bytes = &nothing
        if size:
            memset(self.grow(size, 1), 0, size)

    cpdef int reserve(self, Py_ssize_t capacity) except -1:
        if capacity > self.capacity:
            capacity = max(capacity, 2 * self.capacity, 256)
            # A bytearray owns the bytes, so a view that outlives them keeps them alive.
            larger = PyByteArray_FromStringAndSize(NULL, capacity)
            memcpy(PyByteArray_AS_STRING(larger), self.bytes, self.size)
            self._memory, self.capacity = larger, capacity
            self.bytes = PyByteArray_AS_STRING(larger)
        return 0

    cpdef int resize(self, Py_ssize_t size) except -1:
        if size < 0:
            raise ValueError("a size is negative")
        self.reserve(size)
        self.size = size
        return 0

    cpdef object view(self, Py_ssize_t at, Py_ssize_t size):
        return memoryview(self._memory or bytearray())[at : at + size]

    cpdef bytes take(self, Py_ssize_t at, Py_ssize_t size):
        return PyBytes_FromStringAndSize(self.checked(at, size, 1), size)

    cpdef bint matches(self, Py_ssize_t at, bytes data) except -1:
        return memcmp(self.checked(at, len(data), 1), PyBytes_AS_STRING(data), len(data)) == 0

    cpdef uint64_t read(self, Py_ssize_t at, Py_ssize_t width) except? 0xDEAD:
        cdef const unsigned char *source = <unsigned char *>self.checked(at, 1, width)
        cdef uint64_t number = 0
        if width == 1:
            return source[0]
        if width == 4:
            memcpy(&number, source, 4)
        elif width == 8:
            memcpy(&number, source, 8)
        else:
            raise ValueError("a number has 1, 4 or 8 bytes")
        return number

    cpdef int write(self, Py_ssize_t at, Py_ssize_t width, uint64_t number) except -1:
        cdef char *target = self.checked(at, 1, width)
        if width == 1:
            target[0] = <char>number
        elif width == 4:
            memcpy(target, &number, 4)
        elif width == 8:
            memcpy(target, &number, 8)
        else:
            raise ValueError("a number has 1, 4 or 8 bytes")
        return 0

    cpdef int append(self, object data) except -1:
        cdef Py_buffer source
        if type(data) is bytes:
            memcpy(self.grow(len(<bytes>data), 1), PyBytes_AS_STRING(data), len(<bytes>data))
            return 0
        PyObject_GetBuffer(data, &source, PyBUF_SIMPLE)
        try:
            memmove(self.grow(source.len, 1), source.buf, source.len)
        finally:
            PyBuffer_Release(&source)
        return 0

    cpdef int append_number(self, Py_ssize_t width, uint64_t number) except -1:
        self.grow(1, width)
        return self.write(self.size - width, width, number)

    cpdef int append_from(self, Buffer source, Py_ssize_t at, Py_ssize_t size) except -1:
        source.checked(at, size, 1)
        cdef char *target = self.grow(size, 1)  # It may move the source, if that is this buffer.
        memmove(target, source.bytes + at, size)
        return 0

    cpdef bint append_array(self, object value, object dtype, tuple shape) except -1:
        if not _is_like(value, dtype, shape):
            return False
        cdef cnp.ndarray array = <cnp.ndarray>value
        cdef Py_ssize_t size = cnp.PyArray_NBYTES(array)
        if cnp.PyArray_IS_C_CONTIGUOUS(array):
            memmove(self.grow(size, 1), cnp.PyArray_BYTES(array), size)
        else:
            self.append(value.tobytes())
        return True

    cpdef int drop_first(self, Py_ssize_t size) except -1:
        memmove(self.checked(0, size, 1), self.bytes + size, self.size - size)
        self.size -= size
        return 0

    cdef inline char *checked(self, Py_ssize_t at, Py_ssize_t count, Py_ssize_t width) except NULL:
        """Where `count` records begin, if the buffer holds them all."""
        if not 0 <= at <= self.size or _product(count, width) > self.size - at:
            raise ValueError("the buffer does not hold these bytes")
        return self.bytes + at

    cdef inline char *grow(self, Py_ssize_t count, Py_ssize_t width) except NULL:
        """Adds room for `count` records, and returns where it begins."""
        cdef Py_ssize_t size = _product(count, width)
        if size > self.capacity - self.size:
            self.reserve(self.size + size)
        self.size += size
        return self.bytes + self.size - size


@cython.final
@cython.no_gc
cdef class Places:
    def __cinit__(self, list rows):
        cdef Py_ssize_t at, row, count = len(rows)
        self.count, self._first = count, rows[0]
        self._rows = <Py_ssize_t *>PyMem_Malloc(count * sizeof(Py_ssize_t))
        if not self._rows:
            raise MemoryError
        for at in range(count):
            self._rows[at] = row = rows[at]
            if not 0 <= row < 2**31 - 1:
                raise ValueError(f"there is no row {row}")
            self._bound = max(self._bound, row + 1)
            if row != self._first + at:
                self._first = -(2**31)  # They are not adjacent.

    def __dealloc__(self):
        PyMem_Free(self._rows)

    cpdef int gather(self, Buffer target, Buffer source, Py_ssize_t at, Py_ssize_t width) except -1:
        cdef Py_ssize_t row
        source.checked(at, self._bound, width)
        cdef char *into = target.grow(self.count, width)
        if self._first >= 0:
            memmove(into, source.bytes + at + self._first * width, self.count * width)
        else:
            for row in range(self.count):
                memmove(into + row * width, source.bytes + at + self._rows[row] * width, width)
        return 0

    cpdef int scatter(self, Buffer target, Buffer source, Py_ssize_t at, Py_ssize_t width) except -1:
        cdef Py_ssize_t row
        cdef char *into = target.checked(0, self._bound, width)
        cdef const char *records = source.checked(at, self.count, width)
        if self._first >= 0:
            memmove(into + self._first * width, records, self.count * width)
        else:
            for row in range(self.count):
                memmove(into + self._rows[row] * width, records + row * width, width)
        return 0

    cpdef int scatter_endings(self, Buffer target, Buffer source, Py_ssize_t at) except -1:
        cdef Py_ssize_t row
        cdef char *into = target.checked(0, self._bound, 1)
        cdef const char *scores = source.checked(at, self.count, SCORE_BYTES)
        for row in range(self.count):
            into[self._rows[row]] = scores[row * SCORE_BYTES + 8] | scores[row * SCORE_BYTES + 9]
        return 0


@cython.final
@cython.no_gc
cdef class PackedResult:
    def __cinit__(self):
        self.record = self.info_record = b""

    @property
    def score(self):
        return self._score[:SCORE_BYTES]

    cpdef bint set_score(self, double reward, bint terminated, bint truncated) except -1:
        memcpy(self._score, &reward, 8)
        self._score[8], self._score[9] = terminated, truncated
        return terminated or truncated

    cpdef int keep_score_of(self, PackedResult other) except -1:
        self.checksum = other.checksum
        memmove(self._score, other._score, SCORE_BYTES)
        return 0

    cpdef unshare(self):
        if self.cell is not None:
            self.record, self.cell = self.cell.record(), None

    cpdef uint64_t extend_checksum(self, uint64_t before, list pieces) except? 0xDEAD:
        cdef char[SMALL_BYTES] joined
        cdef const char *data
        cdef Py_ssize_t size, filled = 0
        cdef uint64_t seed = _hash(self._score, SCORE_BYTES, before)
        for piece in pieces:
            if type(piece) is bytes:
                data, size = PyBytes_AS_STRING(piece), len(<bytes>piece)
            elif cnp.PyArray_CheckExact(piece) and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>piece):
                data, size = cnp.PyArray_BYTES(<cnp.ndarray>piece), cnp.PyArray_NBYTES(<cnp.ndarray>piece)
            else:
                break
            if size > SMALL_BYTES - filled:
                break
            memcpy(joined + filled, data, size)
            filled += size
        else:
            self.checksum = _hash(joined, filled, seed)
            return self.checksum
        state = new_hash(seed=seed)
        for piece in pieces:
            state.update(piece)
        self.checksum = state.intdigest()
        return self.checksum


cdef packed struct Head:
    unsigned char mark, flags
    unsigned short padding
    uint32_t count
    uint64_t seq
    uint32_t name_size, info_name_size, starts_size


cpdef int append_head(Buffer target, uint64_t seq, bytes numbers, bytes name, bytes info_name) except -1:
    cdef Head *head = <Head *>memset(target.grow(1, sizeof(Head)), 0, sizeof(Head))
    head.mark, head.count, head.seq = 0xC1, len(numbers) // 8, seq
    head.name_size, head.info_name_size = len(name), len(info_name)
    target.append(name)
    target.append(info_name)
    return target.append(numbers)


cpdef (int, int, uint32_t, uint64_t, uint32_t, uint32_t, uint32_t) read_head(Buffer source, Py_ssize_t at):
    cdef Head *head = <Head *>source.checked(at, 1, sizeof(Head))
    return (
        head.mark, head.flags, head.count, head.seq, head.name_size, head.info_name_size,
        head.starts_size,
    )


cpdef int append_websocket_header(Buffer target, int opcode, uint64_t length, bint masked) except -1:
    cdef int at, width = 0 if length < 126 else 2 if length < 65536 else 8
    cdef Py_ssize_t size = 2 + width + 4 * masked
    cdef unsigned char *header = <unsigned char *>memset(target.grow(1, size), 0, size)
    header[0] = 0x80 | opcode
    header[1] = 0x80 * masked | (126 if width == 2 else 127 if width else length)
    for at in range(width):
        header[2 + at] = <unsigned char>(length >> 8 * (width - 1 - at))
    return 0


cpdef int append_scores(Buffer target, list results) except -1:
    cdef Py_ssize_t at, count = len(results)
    cdef char *into = target.grow(count, SCORE_BYTES + 8)
    cdef PackedResult result
    for at in range(count):
        result = results[at]
        memcpy(into + count * SCORE_BYTES + at * 8, &result.checksum, 8)
        memcpy(into + at * SCORE_BYTES, result._score, SCORE_BYTES)
    return 0


cpdef int append_records(Buffer target, list results, bint of_infos) except -1:
    cdef PackedResult result
    for result in results:
        target.append(result.info_record if of_infos else result.record)
    return 0


cpdef bint has_ending(Buffer source, Py_ssize_t at, Py_ssize_t count) except -1:
    cdef const char *scores = source.checked(at, count, SCORE_BYTES)
    cdef Py_ssize_t row
    for row in range(count):
        if scores[row * SCORE_BYTES + 8] or scores[row * SCORE_BYTES + 9]:
            return True
    return False


cpdef bytes pack_array(object value, object dtype, tuple shape):
    if not _is_like(value, dtype, shape):
        return None
    cdef cnp.ndarray array = <cnp.ndarray>value
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return value.tobytes()
    return PyBytes_FromStringAndSize(cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array))


cpdef list unpack_scalars(Buffer source, Py_ssize_t at, Py_ssize_t count, object dtype):
    cdef Py_ssize_t row, width = _number_width(<cnp.dtype?>dtype)
    cdef long double aligned
    cdef list found = []
    for row in range(count):
        memcpy(&aligned, source.checked(at + row * width, 1, width), width)
        found.append(PyArray_Scalar(&aligned, <cnp.dtype>dtype, NULL))
    return found


cpdef list unpack_arrays(Buffer source, Py_ssize_t at, Py_ssize_t count, object like):
    cdef Py_ssize_t row, width = cnp.PyArray_NBYTES(<cnp.ndarray?>like)
    cdef cnp.ndarray array
    cdef list found = []
    for row in range(count):
        array = _new_like(<cnp.ndarray>like)
        memcpy(cnp.PyArray_BYTES(array), source.checked(at + row * width, 1, width), width)
        found.append(array)
    return found


cpdef tuple unpack_scores(Buffer source):
    cdef cnp.npy_intp row, count = source.size // SCORE_BYTES
    cdef cnp.ndarray rewards = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_DOUBLE)
    cdef cnp.ndarray terminated = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_BOOL)
    cdef cnp.ndarray truncated = cnp.PyArray_SimpleNew(1, &count, cnp.NPY_BOOL)
    cdef const char *scores = source.checked(0, count, SCORE_BYTES)
    for row in range(count):
        memcpy(cnp.PyArray_BYTES(rewards) + 8 * row, scores + row * SCORE_BYTES, 8)
        cnp.PyArray_BYTES(terminated)[row] = scores[row * SCORE_BYTES + 8] != 0
        cnp.PyArray_BYTES(truncated)[row] = scores[row * SCORE_BYTES + 9] != 0
    return rewards, terminated, truncated


cpdef object copy_array(object view):
    cdef cnp.ndarray source = <cnp.ndarray?>view
    if not (cnp.PyArray_IS_C_CONTIGUOUS(source) or source.ndim == 1):
        return view.copy()
    cdef cnp.ndarray copy = _new_like(source)
    cdef char *into = cnp.PyArray_BYTES(copy)
    cdef Py_ssize_t row, width = cnp.PyArray_ITEMSIZE(source)
    if cnp.PyArray_IS_C_CONTIGUOUS(source):
        memcpy(into, cnp.PyArray_BYTES(source), cnp.PyArray_NBYTES(source))
    else:
        for row in range(source.shape[0]):
            memcpy(into + row * width, cnp.PyArray_BYTES(source) + row * source.strides[0], width)
    return copy


ctypedef union Number:
    double real
    long long integer
    long double widest


@cython.final
cdef class NumberPacker:
    def __cinit__(self, list keys, list kinds):
        self._keys, self._kinds = keys, kinds
        dtypes = [np.dtype(np.int64 if kind is int else kind) for kind in kinds]
        self._widths = bytes([_number_width(dtype) for dtype in dtypes])
        self._size = sum(self._widths)

    cpdef bytes pack(self, dict value):
        cdef bytes record = PyBytes_FromStringAndSize(NULL, self._size)
        cdef char *into = PyBytes_AS_STRING(record)
        cdef Py_ssize_t at = 0, count = len(self._widths)
        cdef unsigned char width
        cdef Number number
        cdef int overflow = 0
        for key, member in value.items():
            if at == count or type(member) is not self._kinds[at]:
                return None
            if key is not self._keys[at] and key != self._keys[at]:
                return None
            if isinstance(member, float):
                number.real = PyFloat_AS_DOUBLE(member)
            elif isinstance(member, int):
                number.integer = PyLong_AsLongLongAndOverflow(member, &overflow)
            else:
                PyArray_ScalarAsCtype(member, &number)
            if overflow:
                return None
            width = self._widths[at]
            memcpy(into, &number, width)
            into, at = into + width, at + 1
        return record if at == count else None


ctypedef struct Pcg64:  # What `ctypes.state_address` points to.
    const unsigned char *words  # The state and the increment, of 16 bytes each.
    int has_uint32
    uint32_t uinteger


@cython.final
cdef class GeneratorState:
    def __cinit__(self, bits):
        self._bits = bits
        if type(bits) is np.random.PCG64:
            expected = self.read()
            self._state = <void *><size_t>bits.ctypes.state_address
            if self.read() != expected:  # NumPy was built without integers of 128 bits.
                self._state = NULL

    cpdef tuple read(self):
        cdef Pcg64 *own = <Pcg64 *>self._state
        cdef char[32] flipped
        cdef int at
        if not own:
            state = self._bits.state
            words, rest = state["state"], (state["has_uint32"], state["uinteger"])
            return words["state"].to_bytes(16, "big"), words["inc"].to_bytes(16, "big"), *rest
        for at in range(32):
            flipped[at ^ 15] = own.words[at]
        return flipped[:16], flipped[16:32], own.has_uint32, own.uinteger


cdef inline uint64_t _hash(const char *data, Py_ssize_t size, uint64_t seed) except? 0xDEAD:
    return hash_in_c(data, size, seed) if hash_in_c else <uint64_t>hash_once(data[:size], seed)


cdef inline Py_ssize_t _product(Py_ssize_t count, Py_ssize_t width) except -1:
    cdef Py_ssize_t most = PY_SSIZE_T_MAX // 4
    if count < 0 or width < 0 or <double>count * <double>width > <double>most:
        raise ValueError("a size is negative or too large")
    return count * width


cdef bint _is_like(object value, object dtype, tuple shape) except -1:
    if not cnp.PyArray_CheckExact(value):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    cdef int axis
    if array.ndim != len(shape) or not (array.descr is dtype or array.descr == dtype):
        return False
    for axis in range(array.ndim):
        if array.shape[axis] != <Py_ssize_t>shape[axis]:
            return False
    return True


cdef Py_ssize_t _number_width(cnp.dtype dtype) except -1:
    """Only numbers may be filled with bytes. An array of objects would take them for pointers."""
    if dtype.kind not in b"biuf" or <size_t>dtype.itemsize > sizeof(long double):
        raise TypeError(f"{dtype} is no dtype of numbers")
    return dtype.itemsize


cdef cnp.ndarray _new_like(cnp.ndarray like):
    _number_width(like.descr)
    if not cnp.PyArray_ISNOTSWAPPED(like):
        return np.empty((<object>like).shape, like.descr)
    return cnp.PyArray_SimpleNew(like.ndim, like.shape, cnp.PyArray_TYPE(like))
