import numpy as np
from gymnasium import spaces
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


_shapes = arrays.array_shapes(min_dims=0, max_dims=2, max_side=3)
_boxes = st.one_of(
    st.builds(spaces.Box, st.sampled_from([-np.inf, -1]), st.sampled_from([np.inf, 2]), _shapes),
    st.builds(
        spaces.Box,
        st.just(0),
        st.just(1),
        _shapes,
        st.sampled_from([np.uint8, np.int64, np.float16, np.float64]),
    ),
)
_discretes = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2))
_leaves = st.one_of(
    _boxes,
    _discretes,
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(lambda: spaces.MultiDiscrete([2, 3], start=[-1, 4], dtype=np.int32)),
    st.builds(spaces.Text, st.integers(1, 6), charset=st.sampled_from(["ab", "zé✓"])),
    st.builds(spaces.Sequence, _discretes, stack=st.booleans()),
    st.builds(spaces.Graph, _discretes, st.none() | st.builds(lambda: spaces.Box(0, 1, (2,)))),
)


def _containers(parts):
    some = st.lists(parts, min_size=1, max_size=3)
    return st.one_of(
        some.map(spaces.Tuple),
        some.map(spaces.OneOf),
        some.map(lambda found: spaces.Dict(list(zip("zam", found, strict=False)))),
        st.builds(spaces.Sequence, parts),
    )


SPACES = st.recursive(_leaves, _containers, max_leaves=4)

_dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes()
_hashable = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(st.characters()), st.binary(max_size=8)
)
VALUES = st.recursive(
    st.one_of(
        _hashable,
        st.floats(),
        st.complex_numbers(),
        st.sets(_hashable, max_size=3),
        st.frozensets(_hashable, max_size=3),
        arrays.arrays(_dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
        arrays.arrays(arrays.scalar_dtypes(), ()).map(lambda array: array[()]),
    ),
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.dictionaries(_hashable, parts, max_size=3),
    ),
    max_leaves=6,
)
