cimport cython

cdef Py_ssize_t _STEPS, _RESETS, _ERRORS, _EPISODES, _EPISODE_STEPS, _POSITIVE, _NEGATIVE
cdef double _INFINITY


@cython.final
cdef class Counts:
    cdef public Py_ssize_t steps, resets, errors, tool_errors
    cdef readonly list snapshots, endings
    cdef double[::1] _vitals

    @cython.locals(length=Py_ssize_t, total=double)
    cpdef flush(self)
