cpdef make_quick(object env)
