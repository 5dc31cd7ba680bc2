"""A vector whose rows are served by native vector envs: one *share* of them on each shard.

To the core a share is one slot, whose action is a batch, and whose observation is a batch of
observations, rewards and flags. So all that differs is how rows map to slots.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence, Set
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envshard.core import requests
from envshard.formats import BY_ROW, batches, checkpoints, columns, layouts, values
from envshard.formats.entries import Call, Reset
from envshard.formats.plans import Plan
from envshard.protocol.frames import decoded_record
from envshard.protocol.messages import Final
from envshard.sync import arguments
from envshard.sync.owned import OwnedSlots
from envshard.sync.results import Batch
from envshard.sync.vector import RemoteVectorEnv


def widths(rows: int, shards: int) -> list[int]:
    """As equal as can be, with the wider shares first."""
    count = min(rows, shards)
    return [rows // count + (share < rows % count) for share in range(count)]


def check_arguments(native_mode: str, mode: AutoresetMode, kwargs: Any, merge_infos: bool) -> None:
    if mode.value != native_mode:
        raise ValueError(
            f"this native vector env resets itself in the mode {native_mode!r}, not "
            f"{mode.value!r}; pass that as autoreset_mode, or serve it without `vectorized`"
        )
    if isinstance(kwargs, list | tuple) or not merge_infos:
        raise ValueError(
            "a native vector env has one dict of kwargs, and one info, for all its rows"
        )


class SharedVectorEnv(RemoteVectorEnv):
    def __init__(self, owned: OwnedSlots, settings: checkpoints.Vector) -> None:
        self._bounds = [0, *accumulate(slot.width for slot in owned.owner.slots.values())]
        super().__init__(owned, settings)
        self._results.observations.bind = self._plan
        self._are_equal = len({slot.width for slot in owned.owner.slots.values()}) == 1

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple holds one value for each share, or else for each row."""
        if isinstance(values, list | tuple) and len(self._all) != len(values) == self.num_envs:
            values = [{BY_ROW: [*values[first:stop]]} for first, stop in pairwise(self._bounds)]
        super().set_attr(name, values)

    def _call(self, slots: list[int], request: Callable[[int], Call]) -> tuple[Any, ...]:
        found = super()._call(slots, request)
        if all(type(each) is dict and BY_ROW in each for each in found):
            return tuple(value for each in found for value in each[BY_ROW])
        return found

    def _slots_for(self, env_id: Any) -> list[int]:
        if env_id is None:
            return self._all
        rows = arguments.indices(env_id, self.num_envs)
        shares = list(dict.fromkeys(bisect_right(self._bounds, row) - 1 for row in rows))
        if self._rows_of(shares) != rows:
            raise ValueError(
                "the rows of a native vector env go together, so env_id must list whole shares; "
                f"they begin at the rows {self._bounds[:-1]}"
            )
        return shares

    def _rows_of(self, slots: list[int]) -> list[int]:
        return [row for share in slots for row in range(*self._bounds[share : share + 2])]

    def _slots_with(self, count: int) -> int:
        narrowest = self._bounds[-1] - self._bounds[-2]
        return min(len(self._results.owed), -(-count // narrowest))

    def _count_rows(self, slots: Sequence[int] | Set[int]) -> int:
        return sum(self._bounds[share + 1] - self._bounds[share] for share in slots)

    def _resets(self, slots: list[int], seed: Any, options: Any) -> dict[int, Reset]:
        if isinstance(options, list | tuple) or "reset_mask" in (options or ()):
            raise ValueError(
                "a native vector env is reset whole: no reset_mask, no list of options"
            )
        if isinstance(seed, list | tuple | np.ndarray):
            raise ValueError("a native vector env takes one seed; row r's share gets seed + r")
        seeds = arguments.seeds(seed, [self._bounds[share] for share in slots])
        return {i: requests.reset(each, options) for i, each in zip(slots, seeds, strict=True)}

    def _actions(self, slots: list[int], actions: Any) -> columns.Column:
        if self._are_equal and self._splitter.takes_array and type(actions) is np.ndarray:
            shape = len(slots), self._bounds[1], *actions.shape[1:]
            if actions.shape[:1] == (shape[0] * shape[1],):
                layout = layouts.of_rows(actions.reshape(shape))
                if layout is not layouts.NO_LAYOUT:
                    return columns.pack(layout, len(slots), actions.tobytes())
        bounds = [0, *accumulate(self._count_rows([share]) for share in slots)]
        if (given := batches.count_rows(self.action_space, actions)) != bounds[-1]:
            raise ValueError(f"got {given} actions for {bounds[-1]} envs")
        parts = (batches.cut(self.single_action_space, actions, *span) for span in pairwise(bounds))
        return [values.encode_checked("an action", part) for part in parts]

    def _batch(self, slots: list[int], whole: bool) -> Batch:
        results = self._results
        infos = results.infos.decoded(slots, results.on_repr)
        if whole and not results.losses and (found := results.observations.whole()) is not None:
            batch, rewards, terminated, truncated = _end_to_end(found)
            info = _join_infos(infos, [*pairwise(self._bounds)])
            return batches.reuse(self._reused, batch), rewards, terminated, truncated, info
        shares = columns.decoded(results.observations.get(slots))
        _, _, truncated = results.scores(slots)
        for at, share in enumerate(slots):
            if share in results.losses:
                final = results.finals.get(share)
                shares[at] = self._lost(shares[at], infos[at], bool(truncated[at]), final)
                causes = np.full(len(shares[at][1]), results.losses[share].cause, object)
                infos[at] |= {"envshard_lost_cause": causes}
                infos[at] |= {"_envshard_lost_cause": infos[at]["_envshard_lost"]}
        observations, *scores = zip(*shares, strict=True)
        rewards, terminated, truncated = map(np.concatenate, scores)
        info = _join_infos(infos, [self._bounds[share : share + 2] for share in slots])
        batch = batches.paste(self.single_observation_space, observations)
        batch = batches.reuse(self._reused, batch) if whole else batch
        return batch, rewards, terminated, truncated, info

    def _plan(self, layout: layouts.Layout, view: Any) -> Plan:
        """Each array of the batch has an axis of shares, and then one of their rows."""
        if not all(type(leaf) is layouts.Array for leaf in layout.leaves()):
            return None
        plan = _in_order(self.single_observation_space, view[0])
        return None if plan is None else (plan, *view[1:])

    def _lost(self, share: Any, info: dict[str, Any], truncated: bool, final: Final | None) -> Any:
        """The share's rows, marked as lost, and as truncated unless this is a reset."""
        observations, rewards, terminated, _ = share
        count = len(rewards)
        if final:
            last = batches.members(
                self.single_observation_space, decoded_record(final[0], final[1], None)[0], count
            )
            info |= {"final_obs": np.fromiter(last, object), "_final_obs": np.ones(count, bool)}
        info |= {"envshard_lost": np.ones(count, bool), "_envshard_lost": np.ones(count, bool)}
        nothing = np.zeros_like(rewards), np.zeros_like(terminated)
        return observations, *nothing, np.full(count, truncated)


def _in_order(space: Any, view: Any) -> Plan:
    if isinstance(space, spaces.Dict) and type(view) is dict:
        plans = [(key, _in_order(part, view.get(key))) for key, part in space.items()]
        return None if any(plan is None for _, plan in plans) else plans
    if isinstance(space, spaces.Tuple) and type(view) is tuple:
        parts = tuple(map(_in_order, space, view))
        return None if any(plan is None for plan in parts) else parts
    return view if type(view) is np.ndarray else None


def _end_to_end(found: Any) -> Any:
    if type(found) is dict:
        return {key: _end_to_end(part) for key, part in found.items()}
    if type(found) is tuple:
        return tuple(map(_end_to_end, found))
    return found.reshape(-1, *found.shape[2:])


def _join_infos(infos: list[dict[str, Any]], spans: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Where a share lacks a key, its rows hold zeros, and so does that key's mask."""
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        if isinstance(some := next(info[key] for info in infos if key in info), dict):
            joined[key] = _join_infos([info.get(key, {}) for info in infos], spans)
            continue
        if not (isinstance(some, np.ndarray) and some.ndim):  # A value of the share, not of rows.
            joined[key] = tuple(info.get(key) for info in infos)
            continue
        parts, blank = [], None if some.dtype == object else 0
        for info, (first, stop) in zip(infos, spans, strict=True):
            part = info.get(key)
            if part is None:
                part = np.full((stop - first, *some.shape[1:]), blank, some.dtype)
            parts.append(part + first if key == "env_id" else part)  # EnvPool numbers its own rows.
        joined[key] = np.concatenate(parts)
    return joined
