"""Keeps the latest info of each of a vector's envs, and merges infos as Gymnasium does.

Infos of one layout lie in one buffer, and are merged a column at a time.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envshard.core.steps.blocks import Rows
from envshard.formats import columns, layouts, values
from envshard.formats.layouts import NO_LAYOUT, Layout
from envshard.formats.packing import Buffer, copy_array
from envshard.protocol.frames import Frame, other_layout

Pairs = Iterable[tuple[int, dict[str, Any]]]
"""Pairs of a row and an info. A row may come more than once."""

_EMPTY, _LOOSE, _MOST_KINDS = 0, 1, 10  # A row's kind is one of the first two, or its group's.
_zeros, _copyto = np.zeros, np.copyto

if not hasattr(VectorEnv, "_add_info"):  # Gymnasium has no public way to merge infos.
    raise ImportError("this Gymnasium has no VectorEnv._add_info; upgrade EnvShard")


class Group:
    """The infos of one layout. Every row has room here, but only rows of this `kind` are valid."""

    def __init__(self, kind: int, layout: Layout, count: int) -> None:
        self.kind, self.layout, self.data = kind, layout, Buffer(count * layout.width)
        self.marks = Buffer()
        self.marks.append(bytes([kind]) * count)
        self.view = layout.view(self.data.view(0, self.data.size), count, layout.width)


class Key:
    """How to merge one key. Its `sources` are the kinds that have it, each with its column."""

    def __init__(self, name: str, layout: Layout) -> None:
        self.name, self.mask_name, self.layout = name, f"_{name}", layout
        self.sources: list[tuple[int, Layout, Any]] = []
        self.inner: list[Key] | None = [] if type(layout) is layouts.Dict else None
        is_numpy_bool = type(layout) is layouts.Scalar and layout.dtype.kind == "b"
        self.is_numeric = isinstance(layout, layouts.Leaf) and not is_numpy_bool


class Infos:
    def __init__(self, count: int) -> None:
        self._count, self._kinds, self._no_marks = count, Buffer(count), Buffer(count)
        self._kind_array = np.frombuffer(self._kinds.view(0, count), np.uint8)
        self._everywhere = np.ones(count, bool)
        self._groups: dict[bytes, Group] = {}  # By the name of the layout.
        self._by_kind: dict[int, Group] = {}
        self._loose: dict[int, bytes] = {}
        self._keys: dict[bytes, list[Key] | None] = {}  # By the rows' kinds, in order of first use.

    def put(self, rows: Rows, reply: Frame) -> None:
        layout = reply.info_layout
        group = None if layout is NO_LAYOUT else self._group(layout)
        if group is None and layout is not NO_LAYOUT:
            for index, value in zip(
                rows.indices, columns.encoded(reply.infos() or []), strict=True
            ):
                self.put_encoded(index, value)
            return
        rows.places.scatter(self._kinds, self._no_marks if group is None else group.marks, 0, 1)
        if group is not None:
            rows.places.scatter(group.data, reply.data, reply.infos_at, layout.width)
        for other in reply.other_infos or ():
            self.put_record(rows.indices[other[0]], other[1], other[2])

    def put_encoded(self, index: int, value: bytes) -> None:
        self._loose[index] = value
        self._kinds.write(index, 1, _EMPTY if value == values.EMPTY_DICT else _LOOSE)

    def clear(self) -> None:
        self._kind_array.fill(_EMPTY)

    def encoded(self, indices: list[int]) -> list[bytes]:
        found = []
        for index in indices:
            if (group := self._by_kind.get(kind := self._kinds.read(index, 1))) is None:
                found.append(self._loose[index] if kind == _LOOSE else values.EMPTY_DICT)
            else:
                record = group.data.take(index * group.layout.width, group.layout.width)
                found.append(columns.encoded_record(group.layout, record))
        return found

    def decoded(self, indices: list[int], on_repr: values.OnRepr | None) -> list[Any]:
        found: list[Any] = [None] * len(indices)
        places: dict[int, list[int]] = {}
        for at, index in enumerate(indices):
            if (kind := self._kinds.read(index, 1)) > _LOOSE:
                places.setdefault(kind, []).append(at)
            else:
                found[at] = values.decode(self._loose[index], on_repr) if kind else {}
        for kind, own in places.items():
            layout, source, data = self._by_kind[kind].layout, self._by_kind[kind].data, Buffer()
            for at in own:
                data.append_from(source, indices[at] * layout.width, layout.width)
            for at, info in zip(own, layout.unpack(data, 0, len(own)), strict=True):
                found[at] = info
        return found

    def merged(self, indices: list[int] | None) -> dict[str, Any] | None:
        """Merges these rows, or all. None if Gymnasium would treat one of the values specially."""
        rows = None if indices is None else np.array(indices)
        kinds = self._kind_array if rows is None else self._kind_array[rows]
        listed = self._kinds.take(0, self._count) if rows is None else kinds.tobytes()
        is_one_kind = listed.count(listed[0]) == len(listed)
        order = listed[:1] if is_one_kind else bytes(dict.fromkeys(listed))
        if order not in self._keys:
            self._keys[order] = self._plan(order)
        if (keys := self._keys[order]) is None:
            return None
        if is_one_kind:
            return _merge_alike(keys, rows, self._everywhere[: len(listed)])
        return _merge_mixed(keys, rows, {kind: kinds == kind for kind in order if kind})

    def first_row_with(self, key: str, indices: list[int]) -> int:
        """`indices` must be the rows that `merged` has just taken."""
        for at, index in enumerate(indices):
            group = self._by_kind.get(self._kinds.read(index, 1))
            if group is not None and key in group.view:
                return at
        return -1

    def put_record(self, index: int, name: bytes, record: bytes) -> None:
        group = self._groups.get(name)
        if group is None or len(record) != group.layout.width:
            layout = other_layout(name, record)
            if layout is NO_LAYOUT or (group := self._group(layout)) is None:
                self.put_encoded(index, columns.encoded_record(layout, record))
                return
        self._kinds.write(index, 1, group.kind)
        if record:
            group.data.view(index * len(record), len(record))[:] = record

    def _group(self, layout: Layout) -> Group | None:
        """None if too many groups are in use."""
        if (group := self._groups.get(layout.name)) is not None:
            return group
        in_use = self._kinds.take(0, self._count)
        free = [kind for kind in range(_LOOSE + 1, _MOST_KINDS) if kind not in in_use]
        if not free:
            return None
        kind = ([each for each in free if each not in self._by_kind] or free)[0]
        if kind in self._by_kind:
            del self._groups[self._by_kind[kind].layout.name]
        self._groups[layout.name] = self._by_kind[kind] = Group(kind, layout, self._count)
        self._keys.clear()
        return self._by_kind[kind]

    def _plan(self, order: bytes) -> list[Key] | None:
        keys: list[Key] = []
        if len(self._keys) > 1000:
            self._keys.clear()
        for kind in order:
            group = self._by_kind.get(kind)
            if kind and (group is None or not _add_keys(keys, kind, group.layout, group.view)):
                return None
        return keys


def merge(infos: Pairs, count: int) -> dict[str, Any]:
    """Merges one row at a time, with Gymnasium's own code."""
    rows: VectorEnv[Any, Any, Any] = VectorEnv()
    rows.num_envs = count
    merged: dict[str, Any] = {}
    for row, info in infos:
        merged = rows._add_info(merged, info, row)
    return merged


def _add_keys(keys: list[Key], kind: int, layout: Any, view: Any) -> bool:
    """Returns whether this kind's values can share arrays with those of the earlier kinds."""
    if type(layout) is not layouts.Dict:
        return False
    for name, part in zip(layout.keys, layout.parts, strict=True):
        if name in ("final_obs", "final_info") or name[:1] == "_":
            return False
        keys += [] if name in [each.name for each in keys] else [Key(name, part)]
        (key,) = [each for each in keys if each.name == name]
        key.sources.append((kind, part, view[name]))
        if key.inner is not None:
            if not _add_keys(key.inner, kind, part, view[name]):
                return False
        elif type(part) is layouts.Dict or (key.is_numeric and not _fits(part, key.layout)):
            return False
    return True


def _fits(part: Any, first: Any) -> bool:
    """The first row with a key gives it its dtype. Floats are cut off in an array of integers."""
    if not (isinstance(part, layouts.Leaf) and part.shape == first.shape):
        return False
    is_cut_off = part.dtype.kind == "f" and first.dtype == np.int64
    return is_cut_off or bool(np.can_cast(part.dtype, first.dtype))


def _merge_alike(keys: list[Key], rows: Any, everywhere: Any) -> dict[str, Any]:
    merged = {}
    for key in keys:
        if key.inner is not None:
            merged[key.name] = _merge_alike(key.inner, rows, everywhere)
        elif key.is_numeric:
            view = key.sources[0][2]
            merged[key.name] = copy_array(view) if rows is None else view[rows]
        else:
            merged[key.name] = _objects(key, rows, {key.sources[0][0]: everywhere})
        merged[key.mask_name] = copy_array(everywhere)
    return merged


def _merge_mixed(keys: list[Key], rows: Any, masks: dict[int, Any]) -> dict[str, Any] | None:
    merged = {}
    for key in keys:
        mask = masks[key.sources[0][0]]
        for source in key.sources[1:]:
            mask = mask | masks[source[0]]
        if key.inner is not None:
            value: Any = _merge_mixed(key.inner, rows, masks)
        else:
            value = _numbers(key, rows, masks) if key.is_numeric else _objects(key, rows, masks)
        if value is None:
            return None
        merged[key.name], merged[key.mask_name] = value, copy_array(mask)
    return merged


def _numbers(key: Key, rows: Any, masks: dict[int, Any]) -> Any:
    array = None
    for kind, _, whole in key.sources:
        view, mask = whole if rows is None else whole[rows], masks[kind]
        if array is None:
            array = _zeros(view.shape, view.dtype)
        elif view.dtype.kind == "f" and array.dtype.kind == "i":
            view = view[mask]
            if not float(abs(view).max()) < 2.0**62:  # Gymnasium then raises.
                return None
            array[mask] = view
            continue
        if view.ndim == 1:
            _copyto(array, view, "safe", mask)
        else:
            array[mask] = view[mask]
    return array


def _objects(key: Key, rows: Any, masks: dict[int, Any]) -> Any:
    array = np.empty(len(masks[key.sources[0][0]]), object)
    for kind, layout, view in key.sources:
        own = np.flatnonzero(masks[kind])
        members = layout.members(_take(view, own if rows is None else rows[own]), len(own))
        for row, member in zip(own.tolist(), members, strict=True):
            array[row] = member
    return array


def _take(view: Any, rows: Any) -> Any:
    if type(view) is dict:
        return {name: _take(part, rows) for name, part in view.items()}
    return tuple([_take(part, rows) for part in view]) if type(view) is tuple else view[rows]
