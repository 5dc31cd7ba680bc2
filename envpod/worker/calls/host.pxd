cdef class Host:
    cdef public bint is_full
    cdef public object concurrency

    cpdef take_turn(self, list jobs)
    cpdef bint tidy(self) except -1
