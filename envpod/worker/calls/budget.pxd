cimport cython


@cython.final
cdef class Budget:
    cdef double _seconds_left
    cdef Py_ssize_t _entries_left, _bytes_left

    cpdef bint spend(self, double seconds, Py_ssize_t entries, Py_ssize_t size) except -1
