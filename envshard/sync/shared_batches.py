"""A vector's batches in shared memory. Shards write one, and the trainer gets it with no copy.

Invariants:
- A request names a batch that holds the latest observation of none of its rows, and is not lent.
- The trainer gets a private mapping, so what it writes to its arrays changes only its own pages.
- A batch is retired, and never named again, once anyone may use it unseen: a forked child that has
  its arrays, or a shard that was given up and may yet wake.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from envshard.formats.layouts import LARGE_BYTES, Layout
from envshard.formats.plans import Plan
from envshard.net import shared_memory

Bind = Callable[[Layout, Any], Plan]
"""Returns the `Plan` that makes a batch from a layout's view."""

_SMALLEST_BYTES = 2**16  # Below this, the stream is as quick.
_SMALLEST_LENT_BYTES = 2**19  # Below this, a copy costs less than a mapping.
_MOST_LENT = 4  # A trainer that keeps more gets copies.
_MOST = _MOST_LENT + 3

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if shared_memory.IS_AVAILABLE:
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class SharedBatch(shared_memory.Columns):
    def __init__(self, layout: Layout, count: int, bind: Bind) -> None:
        super().__init__(layout, count)
        self._file, self.address = shared_memory.create(self)
        weakref.finalize(self, self._file.close).atexit = False
        places = [*zip(self.leaves, self.offsets, strict=True)]
        views = [leaf.view(self.memory, count, leaf.width, at) for leaf, at in places]
        self.plan = bind(layout, layout.nest(iter(views)))
        # Small columns are copied, so that a trainer which keeps only those holds no batch.
        self._lendable = {
            id(view): (view, at)
            for view, (leaf, at) in zip(views, places, strict=True)
            if leaf.width >= LARGE_BYTES
        }
        self.is_retired = False
        self._mapping: Callable[[], Any] = lambda: None
        self._forks_at_lending = _forks

    @property
    def is_lent(self) -> bool:
        return self._mapping() is not None

    @property
    def was_forked(self) -> bool:
        return self._forks_at_lending != _forks

    def lender(self) -> Callable[[Any], Any]:
        """Returns a function that turns each of the plan's views into the trainer's array."""
        self.is_retired |= self.was_forked
        self._forks_at_lending = _forks
        mapping = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_COPY)
        self._mapping = weakref.ref(mapping)

        def lend(view: Any) -> Any:
            if (found := self._lendable.get(id(view))) is None:
                return view.copy()
            return np.ndarray(view.shape, view.dtype, mapping, found[1])

        return lend


class SharedBatches:
    def __init__(self, layout: Layout, count: int, bind: Bind) -> None:
        self._layout, self._count, self._bind = layout, count, bind
        self._batches: list[SharedBatch] = []

    @staticmethod
    def would_pay(layout: Layout, count: int) -> bool:
        is_large = layout.width >= LARGE_BYTES and count * layout.width >= _SMALLEST_BYTES
        return is_large and shared_memory.IS_AVAILABLE

    def find_free(self, in_use: list[SharedBatch | None]) -> SharedBatch | None:
        for batch in [*self._batches]:
            is_lent = batch.is_lent  # Read first: another thread may fork, then drop its arrays.
            if batch.is_retired or batch.was_forked:
                self._batches.remove(batch)
            elif not is_lent and batch not in in_use:
                return batch
        if len(self._batches) >= _MOST:
            return None
        try:
            self._batches.append(SharedBatch(self._layout, self._count, self._bind))
        except OSError:  # No descriptor or address is left, and the stream needs none.
            return None
        return self._batches[-1]

    def lender(self, batch: SharedBatch) -> Callable[[Any], Any] | None:
        """None if the batch is to be copied."""
        if batch.size < _SMALLEST_LENT_BYTES or batch.is_lent:
            return None
        if sum([each.is_lent for each in self._batches]) >= _MOST_LENT:
            return None
        try:
            return batch.lender()
        except OSError:
            return None
