"""One remote env."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium

from envshard.client.steps import Step, StepInbox, check, returned
from envshard.core import requests
from envshard.errors import EpisodeLost, InvalidAction, ResetNeeded, UsageError
from envshard.formats import checkpoints, foreign, is_served, spaces, values
from envshard.sync.owned import OwnedSlots

_ONLY = [0]
_OWN = frozenset({"observation_space", "action_space", "metadata", "spec"})


class RemoteEnv(gymnasium.Env[Any, Any]):
    """A `gymnasium.Env` that runs on a shard. Made by `Pool.env`."""

    def __init__(self, owned: OwnedSlots, needs_reset: bool = True) -> None:
        self._assigned: set[str] = set()
        self._owned, self._flights = owned, owned.session.core.flights
        self._steps: StepInbox = owned.owner.inbox
        self.observation_space, self.action_space = owned.observation_space, owned.action_space
        vars(self).update({name: owned.details[name] for name in ("metadata", "render_mode")})
        self.spec = foreign.build_spec(spec) if (spec := owned.details.get("spec")) else None
        self._needs_reset = needs_reset
        self._is_waiting = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        request = requests.reset(seed, options)
        super().reset(seed=None if seed is None else int(seed))
        self._needs_reset, lost = True, {}
        while isinstance(outcome := self._run(self._flights.reset, {0: request}), EpisodeLost):
            warnings.warn(f"{outcome}; going on with a fresh env", RuntimeWarning, stacklevel=2)
            lost = {"envshard_lost": True, "envshard_lost_cause": outcome.cause}
        observation, *_, info = self._unpack(outcome)
        if changed := self._steps.new_spaces:
            self.observation_space, self.action_space = map(spaces.build, values.decode(changed))
            self._steps.new_spaces = None
        return observation, info | lost

    def step(self, action: Any) -> Step:
        self._owned.check_open()
        encoded = values.encode_checked("an action", action)
        if self._needs_reset:
            raise ResetNeeded(
                "call reset before step, and after a step that failed or was interrupted"
            )
        self._needs_reset = True
        return self._unpack(self._run(self._flights.step, _ONLY, [encoded]))

    def save(self) -> bytes:
        """A checkpoint, from which `Pool.restore` goes on exactly, in any process."""
        self._check_not_waiting()
        return self._owned.save(lambda: checkpoints.Env(self._needs_reset))

    def __deepcopy__(self, _: object) -> "RemoteEnv":
        """An independent copy, in a slot of its own."""
        twin: RemoteEnv = self._owned.pool.restore(self.save())
        twin.observation_space, twin.action_space, twin._np_random = copy.deepcopy(
            (self.observation_space, self.action_space, self._np_random)
        )
        return twin

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """The remote env's attribute `name`, or what calling it returns."""
        (outcome,) = self._owned.call(_ONLY, lambda _: requests.call(name, args, kwargs))
        check(self._owned.owner.slots[0].loss)  # Or the answer would come from a fresh env.
        return returned(outcome)

    def render(self) -> Any:
        return self.call("render")

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or (is_served(name) and self.call("has_wrapper_attr", name))

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self.call("get_wrapper_attr", name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return bool(self.call("set_wrapper_attr", name, value, force=force))

    def __setattr__(self, name: str, value: Any) -> None:
        """A RemoteEnv is its own `unwrapped`, so `env.unwrapped.gravity = 5` comes here."""
        if name[0] != "_" and name not in _OWN and not callable(getattr(type(self), name, None)):
            if not self.set_wrapper_attr(name, value, force=False):
                raise AttributeError(f"the remote env has no {name!r}; add it by set_wrapper_attr")
            if not hasattr(type(self), name):
                self._assigned.add(name)
                return
        object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        """Reads only names that were assigned, since libraries probe an env for many names."""
        if name[0] != "_" and name in self._assigned:
            return self.call("get_wrapper_attr", name)
        raise AttributeError(f"a RemoteEnv has no {name!r}; read the env's by get_wrapper_attr")

    def mark_scored(self) -> None:
        """For a recording: the episode has not ended, and its return so far is its score."""
        with (owned := self._owned).session:
            for slot in owned.owner.slots.values():
                owned.session.core.note_score(slot, is_sure=True)

    def close(self) -> None:
        self._owned.close()

    def _run(self, start: Callable[..., None], *arguments: Any) -> Any:
        owned = self._owned
        owned.check_open()
        self._check_not_waiting()
        with owned.session:
            owned.settle(_ONLY)
            self._steps.outcomes.clear()  # Drops the result of an interrupted step, if any.
            start(owned.owner, *arguments)
            self._is_waiting = True
            try:
                owned.session.wait(lambda: self._steps.outcomes or not owned.owner.slots)
            finally:
                self._is_waiting = False
            owned.check_open()  # A signal handler may have closed the env.
            return self._steps.outcomes.pop(0)

    def _check_not_waiting(self) -> None:
        if self._is_waiting:
            raise UsageError(
                "the env is in a step or a reset; in a signal handler, set a flag, and act on it "
                "when that call has returned"
            )

    def _unpack(self, outcome: Any) -> Step:
        self._owned.session.driver.show_warnings()
        self._needs_reset = isinstance(outcome, Exception) and not isinstance(
            outcome, InvalidAction
        )
        step: Step = check(outcome)
        return step
