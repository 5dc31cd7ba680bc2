cimport cython

from envshard.formats.packing cimport GeneratorState

cdef object _encode

@cython.final
cdef class StartingState:
    cdef object _streams, _core, _modules
    cdef list _owners, _generators, _readers
    cdef bint _is_atari

    @cython.locals(at=Py_ssize_t, reader=GeneratorState, generators=list)
    cpdef bytes save(self, bint seeded)
