"""Makes an env's attributes as quick again as they were before a snapshot or a note read them.

Python keeps an object's attributes in an array until something asks for its `__dict__`. Before
3.13 it then goes through that dict for ever, which costs CartPole 6%. So the array is handed back
from the dict to the object. Both layouts are final, since these versions get only security fixes.
"""

from gc import get_referents

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030D0000 && defined(NDEBUG)
    static int has_array(PyObject *thing) {
        PyTypeObject *kind = Py_TYPE(thing);
        return kind->tp_flags & Py_TPFLAGS_MANAGED_DICT && kind->tp_new == PyBaseObject_Type.tp_new;
    }
    static void drop_dict(PyObject *thing) {
        /* 3.11 has the array's address before the dict's. 3.12 has either, the array's less 1. */
        char **place = (char **)thing - 3;
        PyDictObject *dict = (PyDictObject *)*place;
        if (!dict || (uintptr_t)dict & 1 || !PyDict_CheckExact(dict) || Py_REFCNT(dict) > 1) return;
        /* Only a dict that still shares the keys of its object's class has such an array. */
        if (dict->ma_keys != ((PyHeapTypeObject *)Py_TYPE(thing))->ht_cached_keys) return;
    #if PY_VERSION_HEX < 0x030C0000
        place[-1] = (char *)dict->ma_values;
        *place = NULL;
    #else
        *place = (char *)dict->ma_values - 1;
    #endif
        dict->ma_values = NULL;
        Py_DECREF(dict);
    }
    #else
    #define has_array(thing) 0
    #define drop_dict(thing)
    #endif
    """
    bint has_array(object thing)
    void drop_dict(object thing)

cdef Py_ssize_t _MAX_VISITED = 2000  # Only the objects nearest to the env.
cdef Py_ssize_t _MAX_ENTERED = 256  # The objects in a larger container are taken to be data.


cpdef make_quick(object env):
    cdef list level = [env], entered
    cdef set seen = set()
    while level:
        entered = []
        for thing in level:
            kind = type(thing)  # Compared with `is`, so that none of the env's code runs.
            is_container = kind is list or kind is tuple or kind is dict
            is_entered = len(thing) <= _MAX_ENTERED if is_container else has_array(thing)
            if is_entered and len(seen) < _MAX_VISITED and id(thing) not in seen:
                seen.add(id(thing))
                entered.append(thing)
                if has_array(thing):
                    drop_dict(thing)
        level = get_referents(*entered)
