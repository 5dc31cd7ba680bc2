"""Keeps arrays that share memory, such as `self.position = self.state[:2]`, sharing it.

Pickle writes each array's values apart. So a first pass notes where the arrays lie, and only if
some overlap does a second pass write those as views.
"""

import array
import ctypes
import operator
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

_MAX_COMPARED = 32


@dataclass
class _Region:
    """Memory from `low` to before `high`, in which `arrays` lie."""

    low: int
    high: int
    arrays: list[Any]
    holder: Any = None  # The env's object that owns this memory, if it is no array.

    @cached_property
    def buffer(self) -> Any:
        if self.holder is not None:
            return self.holder
        return bytearray(ctypes.string_at(self.low, self.high - self.low))


class _Field:
    """Pickles as an attribute of the copy of `owner`."""

    def __init__(self, owner: Any, name: str) -> None:
        self._arguments = owner, name

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._arguments


class Sharing:
    """Which of a pickle's arrays share memory. The object is false if none do."""

    def __init__(self, arrays: list[Any], pickled: Callable[[], Iterable[Any]]) -> None:
        """`pickled` gives every object that the pickle holds."""
        views = [each for each in arrays if each.base is not None and each.size]
        regions = []
        if views:
            regions = [*filter(_is_shared, _overlapping(each for each in arrays if each.size))]
            held = [*_held_by_others(views, pickled)]
            regions = held + [r for r in regions if not any(h.low <= r.low < h.high for h in held)]
        self._regions = sorted(regions, key=lambda region: region.low)

    def __bool__(self) -> bool:
        return bool(self._regions)

    def reduce(self, view: Any) -> Any:
        low, high = _bounds(view)
        at = bisect_right(self._regions, low, key=lambda region: region.low) - 1
        if at < 0 or not view.size or high > (region := self._regions[at]).high:
            return NotImplemented
        if isinstance(base := _root(view), np.ndarray) and base.dtype.hasobject:
            # An array of objects holds addresses, so its views are rebuilt from the array.
            if base is view:
                return NotImplemented
            if base.dtype != view.dtype:
                return operator.getitem, (base, _column_of(base, view))
            start = (_address(view) - _address(base)) // base.itemsize
            return restore_objects, (base, start, view.shape, view.strides)
        place = view.shape, view.dtype, region.buffer, _address(view) - region.low, view.strides
        if type(view) is np.ndarray and view.flags.writeable:
            return np.ndarray, place  # The usual view needs no function of ours.
        fields = {} if isinstance(view, np.memmap) else getattr(view, "__dict__", {})
        return restore_view, (type(view), place, view.flags.writeable, fields)


def restore_view(kind: type, place: tuple[Any, ...], is_writeable: bool, fields: Any) -> Any:
    view: Any = np.ndarray(*place).view(kind)
    view.flags.writeable = is_writeable
    getattr(view, "__dict__", {}).update(fields)
    return view


def restore_objects(base: Any, start: int, shape: Any, strides: Any) -> Any:
    return np.lib.stride_tricks.as_strided(base.ravel("K")[start:], shape, strides)


def _column_of(table: Any, view: Any) -> str:
    for name in table.dtype.names or ():
        if table[name].__array_interface__ == view.__array_interface__:
            return str(name)
    raise pickle.PicklingError("it is a view of a part of a table that holds objects")


def _overlapping(arrays: Iterable[Any]) -> list[_Region]:
    regions: list[_Region] = []
    for (low, high), each in sorted(((_bounds(a), a) for a in arrays), key=lambda pair: pair[0]):
        if regions and low < regions[-1].high:
            regions[-1].high = max(regions[-1].high, high)
            regions[-1].arrays.append(each)
        else:
            regions.append(_Region(low, high, [each]))
    return regions


def _is_shared(region: _Region) -> bool:
    """Two columns of a large table overlap without sharing, and must not bring the table along."""
    arrays = region.arrays
    if len(arrays) < 2 or not any(each.flags.writeable for each in arrays):
        return False
    if (
        len(arrays) > _MAX_COMPARED
        or sum(each.nbytes for each in arrays) > region.high - region.low
    ):
        return True
    return any(np.shares_memory(*pair) for pair in combinations(arrays, 2))


def _held_by_others(views: list[Any], pickled: Callable[[], Iterable[Any]]) -> Iterator[_Region]:
    """Memory of objects that are no arrays: a `bytearray`, or a field of MuJoCo's data or model."""
    roots = {id(root): root for root in map(_root, views) if not isinstance(root, np.ndarray)}
    has_native = any(type(root).__name__ == "PyCapsule" for root in roots.values())
    addresses = [*map(_address, views)]
    for holder in pickled() if roots else ():
        found: list[tuple[Any, Any]] = []
        if id(holder) in roots and isinstance(holder, bytearray | array.array):
            found = [(holder, np.frombuffer(holder, np.uint8))]
        elif has_native and type(holder).__name__ in ("MjData", "MjModel"):
            found = [(_Field(holder, name), getattr(holder, name)) for name in dir(holder)]
        for source, whole in found:
            if isinstance(whole, np.ndarray) and whole.size:
                low, high = _bounds(whole)
                if any(low <= address < high for address in addresses):
                    yield _Region(low, high, [], source)


def _root(view: Any) -> Any:
    """The object that owns the view's memory."""
    while True:
        base = view.obj if type(view) is memoryview else getattr(view, "base", None)
        if base is None:
            return view
        view = base


def _address(view: Any) -> int:
    address: int = view.__array_interface__["data"][0]
    return address


def _bounds(view: Any) -> tuple[int, int]:
    low = _address(view)
    high = low + view.itemsize
    for length, stride in zip(view.shape, view.strides, strict=True):
        reach = (length - 1) * stride
        low, high = low + min(0, reach), high + max(0, reach)
    return low, high
