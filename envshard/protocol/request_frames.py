"""Writes the frames of requests."""

from typing import Any

from envshard.formats import MAX_MESSAGE_BYTES, layouts
from envshard.formats.columns import Column, Packed, pack_integers
from envshard.formats.entries import PLAIN_RESET, Reset
from envshard.formats.layouts import NO_LAYOUT, Layout
from envshard.formats.packing import Buffer, Places, append_head
from envshard.protocol.frames import Shared, encode_tail

_LARGEST_ACTIONS = MAX_MESSAGE_BYTES // 2


class Actions:
    """The actions and resets of a request that is being sent, in the order of its rows."""

    def __init__(self) -> None:
        self.count = self.size = 0
        self.layout: Layout = NO_LAYOUT
        self.records = Buffer()
        self.loose: list[bytes] | None = None
        self.resets: dict[int, Reset] | None = None  # For all rows, or for none.
        self._dtype: Any = None  # The last array's dtype, shape and layout of rows.
        self._shape: tuple[int, ...] = (-1,)
        self._array_layout: Layout = NO_LAYOUT

    def load_array(self, batch: Any) -> bool:
        """Returns False if the array's rows have no layout."""
        if self.load_alike(batch):
            return True
        if (layout := layouts.of_rows(batch)) is NO_LAYOUT:
            return False
        self._dtype, self._shape, self._array_layout = batch.dtype, batch.shape, layout
        return self.load_alike(batch)

    def load_alike(self, batch: Any) -> bool:
        """Returns False unless `batch` is an array with the last array's dtype and shape."""
        self.records.resize(0)
        if not self.records.append_array(batch, self._dtype, self._shape):
            return False
        self.layout, self.loose, self.resets = self._array_layout, None, None
        self.count, self.size = self._shape[0], self.records.size
        return True

    def load(self, column: Column | None, resets: dict[int, Reset] | None = None) -> None:
        self.records.resize(0)
        self.layout, self.loose, self.resets = NO_LAYOUT, None, resets
        if column is None:
            sizes = [len(each.options) for each in (resets or {}).values()]
            self.count, self.size = len(sizes), sum(sizes)
        elif isinstance(column, list):
            self.loose, self.count, self.size = column, len(column), sum(map(len, column))
        else:
            self.layout = layouts.named(column.layout)
            self.records.append(column.data)
            self.count, self.size = column.count, self.records.size

    def load_one(self, order: Column | Reset) -> None:
        if isinstance(order, Reset):
            self.load(None, {0: order})
        else:
            self.load(order)

    def is_too_large(self) -> bool:
        """If so, each row needs a message of its own."""
        return self.size > _LARGEST_ACTIONS

    def of_row(self, row: int) -> Column | Reset:
        if self.resets is not None:
            return self.resets[row]
        if self.loose is not None:
            return [self.loose[row]]
        record: Any = self.records.take(row * self.layout.width, self.layout.width)
        return Packed(self.layout.name, 1, record)


class RequestFrame:
    """The latest request of some slots. Its header is written again only if the layout changes."""

    def __init__(self, numbers: list[int], rows: list[int]) -> None:
        """`numbers` are the slots' numbers on their shard, and `rows` their rows in the actions."""
        self.numbers, self.count = pack_integers(numbers), len(numbers)
        self.data = Buffer()
        # The offset of the rows' bytes, each 1 for a reset. 0 until the first write.
        self.ops_at = 0
        self.layout: Layout = NO_LAYOUT
        self.loose: list[bytes] | None = None  # The actions, if they have no layout.
        self.listed: dict[int, Reset] | None = None  # The resets that are not plain ones.
        self._rows, self._places = rows, Places(rows)

    def write(
        self,
        actions: Actions,
        ended: Buffer | None,
        places: Places | None,
        shared: Shared | None = None,
    ) -> None:
        """A row is reset in place of its step if `ended` has a 1 at the row's place."""
        data, layout = self.data, actions.layout
        if layout is not self.layout or not self.ops_at:
            data.resize(0)
            append_head(data, 0, self.numbers, layout.name, b"")
            self.layout, self.ops_at = layout, data.size
        data.resize(self.ops_at)
        if ended is not None and places is not None and actions.resets is None:
            places.gather(data, ended, 0, 1)
        else:
            data.append((b"\0" if actions.resets is None else b"\1") * self.count)
        if layout is not NO_LAYOUT:
            self._places.gather(data, actions.records, 0, layout.width)
            self.loose = self.listed = None
        if layout is NO_LAYOUT or shared is not None:
            self._write_tail(actions, shared)

    def order_of(self, row: int) -> Column | Reset:
        """The row's reset, or its action as a column of one."""
        if self.data.read(self.ops_at + row, 1):
            return (self.listed or {}).get(row, PLAIN_RESET)
        if self.loose is not None:
            return [self.loose[row]]
        width = self.layout.width
        record: Any = self.data.take(self.ops_at + self.count + row * width, width)
        return Packed(self.layout.name, 1, record)

    def _write_tail(self, actions: Actions, shared: Shared | None) -> None:
        loose, resets = actions.loose, actions.resets
        self.loose = None if loose is None else [loose[row] for row in self._rows]
        self.listed = {}
        for at, row in enumerate(self._rows if resets else ()):
            if resets and resets[row] != PLAIN_RESET:
                self.listed[at] = resets[row]
        self.data.append(encode_tail((self.listed, self.loose, shared)))
