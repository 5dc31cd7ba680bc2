"""The latest observation of each of a vector's slots."""

from typing import Any

from envshard.core.steps.blocks import Rows
from envshard.formats import columns
from envshard.formats.columns import Column, Packed
from envshard.formats.layouts import NO_LAYOUT, Layout
from envshard.formats.packing import Buffer, copy_array
from envshard.formats.plans import Plan, follow
from envshard.protocol.frames import Frame
from envshard.sync.shared_batches import Bind, SharedBatch, SharedBatches

_copy = copy_array


class Observations:
    """An observation lies in one of three places: in the shared batch that its shard wrote it to,
    in a buffer with the others of its layout, or else encoded, as a `loose` one."""

    def __init__(self, count: int) -> None:
        self.bind: Bind = lambda *_: None
        self.shared: SharedBatches | None = None  # Set if the buffer's layout is large.
        self._count, self._all = count, Packed(b"", count, memoryview(b""))
        self._layout: Layout = NO_LAYOUT
        self._data = Buffer()
        self._plan: Plan = None
        self._loose = dict.fromkeys(range(count), b"")  # Empty for a row that has had no value.
        self._batches: dict[int, SharedBatch] = {}

    def has(self, index: int) -> bool:
        return self._loose.get(index) != b""

    def put(self, rows: Rows, reply: Frame) -> None:
        layout, loose = reply.layout, reply.loose
        if self._batches:
            for index in rows.indices:
                self._batches.pop(index, None)
        if reply.batch is not None:
            self._batches.update(dict.fromkeys(rows.indices, reply.batch))
        elif loose is None and (layout is self._layout or self._adopt(layout)):
            rows.places.scatter(self._data, reply.data, reply.records_at, layout.width)
        else:
            loose = columns.encoded(reply.values() or [])
            self._loose.update(zip(rows.indices, loose, strict=True))
            return
        if self._loose:
            for index in rows.indices:
                self._loose.pop(index, None)

    def put_encoded(self, index: int, value: bytes) -> None:
        self._loose[index] = value
        self._batches.pop(index, None)

    def free_batch(self, indices: list[int]) -> SharedBatch | None:
        if self.shared is None:
            return None
        return self.shared.find_free([*map(self._batches.get, indices)])

    def get(self, indices: list[int] | None = None) -> Column:
        """All rows by default. The column is valid until the next `put`."""
        rows = range(self._count) if indices is None else indices
        for index in rows if self._batches else ():
            self._fetch(index)
        if not (loose := self._loose):
            return self._all if indices is None else columns.take(self._all, columns.where(indices))
        packed = [index for index in rows if index not in loose]
        encoded = iter(columns.encoded(columns.take(self._all, packed)) if packed else ())
        return [loose[index] if index in loose else next(encoded) for index in rows]

    def whole(self) -> Any:
        """The batch of all rows, or None if it has no plan."""
        if self._batches:
            batches = [*self._batches.values()]
            if batches.count(batch := batches[0]) == self._count and batch.plan is not None:
                return follow(batch.plan, (self.shared and self.shared.lender(batch)) or _copy)
            self.get()
        return None if self._loose or self._plan is None else follow(self._plan, _copy)

    def _fetch(self, index: int) -> None:
        if (batch := self._batches.pop(index, None)) is None:
            return
        if batch.layout.name == self._layout.name:
            batch.cell(index).copy_to(
                self._data.view(index * batch.layout.width, batch.layout.width)
            )
        else:
            self._loose[index] = columns.encoded_record(batch.layout, batch.cell(index).record())

    def _adopt(self, layout: Layout) -> bool:
        """Change to this layout, if the buffer holds no row."""
        count = self._count
        if layout.name == self._layout.name:
            self._layout = layout
        elif len(self._loose) == count:
            self._layout, self._data = layout, Buffer(count * layout.width)
            self._all = Packed(layout.name, count, self._data.view(0, self._data.size))
            self._plan = self.bind(layout, layout.view(self._all.data, count, layout.width))
            pays = SharedBatches.would_pay(layout, count)
            self.shared = SharedBatches(layout, count, self.bind) if pays else None
        return self._layout is layout
