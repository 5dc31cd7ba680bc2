"""A pool's env for TRL's `GRPOTrainer(environment_factory=...)`."""

import asyncio
import copyreg
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet

from envshard import EnvInfo, EnvShardError, InvalidAction, Pool, RemoteEnv, connect
from envshard.adapters import trl_tools
from envshard.adapters.chat import Chat
from envshard.adapters.content import Content, are_blocks, is_picture, to_text, with_images
from envshard.adapters.rules import (
    FaultReward,
    Rules,
    Seeds,
    count_losses,
    lowest_return,
    note_return,
    target_or_default,
)
from envshard.errors import Cause, EpisodeError

_threads = ThreadPoolExecutor(4096, "envshard-trl")  # Threads start only as they are needed.


@dataclass(frozen=True)
class _Setup:
    pool: Pool
    kwargs: dict[str, Any] | None
    rules: Rules


class _Batch:
    """The instances that `GRPOTrainer` plays together. A member's next reset starts a new batch."""

    def __init__(self, number: int = 0) -> None:
        self.number, self.members = number, WeakSet["ShardEnvironment"]()


class _Factory(type):
    """The metaclass of what `environment_factory` returns, so that those classes can pickle."""


class ShardEnvironment(metaclass=_Factory):
    """Plays one rollout at a time. Add no public methods: TRL would treat them as tools.

    Reward functions may read `lost`, `lost_cause`, `total_reward`, and the remote env's attributes.
    """

    _setup: ClassVar[_Setup]
    _latest: ClassVar[list[_Batch]]  # One item, in a list so that subclasses share it.

    def __init__(self) -> None:
        self.lost_cause: Cause | None = None
        self._info = self._setup.pool.env_info
        self._env: RemoteEnv | None = None  # Dropping this object frees the env's slot.
        self._is_over = True
        self._failure: EnvShardError | None = None
        self._lock = asyncio.Lock()
        self._creating_thread = threading.get_ident()
        self._batch: _Batch | None = None
        self._scored: list[float | None] = []  # The reward once known. A step empties the list.

    @property
    def lost(self) -> bool:
        return self.lost_cause is not None

    @property
    def total_reward(self) -> float:
        return self._chat.total_reward

    def reset(self, **row: Any) -> Content | None:
        self._close()
        setup, self.lost_cause, self._failure = self._setup, None, None
        self._scored, self._batch = [], self._join_batch()
        group = self._batch.number if self._batch else None
        self._chat = Chat(self._info, row, setup.rules, group=group)
        self._env = setup.pool.env(kwargs=setup.kwargs, reuse=True)
        try:
            observation, info = self._env.reset(seed=self._chat.seed, options=self._chat.options)
        except BaseException:
            self._close()
            raise
        self._is_over = False
        opening = self._chat.opening(observation, info)
        return with_images(observation) if are_blocks(observation) else opening or None

    def get_reward(self) -> float | None:
        """None for a lost episode that gets no `fault_reward`. TRL then leaves it out."""
        if not self._scored and self._batch:
            self._score_together()
        reward = self._own_reward()
        if self._failure:  # Raised here, because TRL shows a tool's errors to the model.
            raise self._failure
        if self.lost_cause in (None, "shard"):
            return reward
        return self._setup.rules.reward_for_a_fault(self._returns_not_to_beat())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(
                f"{name!r} is private, and a shard serves no name that starts with _; give the env "
                "a public attribute or property"
            )
        if self._env is None:
            why = "its episode was lost; look at `lost` first" if self.lost else "it has no episode"
            raise AttributeError(f"the env's {name!r} cannot be read, since {why}")
        return self._env.get_wrapper_attr(name)

    def _join_batch(self) -> _Batch | None:
        """None under `AsyncGRPOTrainer`, which has no batches and resets on other threads."""
        if threading.get_ident() != self._creating_thread:
            return None
        if self in self._latest[0].members:
            self._latest[0] = _Batch(self._latest[0].number + 1)
        self._latest[0].members.add(self)
        return self._latest[0]

    def _score_together(self) -> None:
        """Scores the batch in parallel: TRL asks for rewards one by one, and each may run tests."""
        due = [each for each in self._members() if each._env and each._chat.is_scored_at_the_end]
        list(_threads.map(ShardEnvironment._own_reward, due))

    def _members(self) -> list["ShardEnvironment"]:
        joined = [*self._batch.members] if self._batch else []
        return [each for each in joined if each._batch is self._batch]

    def _own_reward(self) -> float | None:
        if not self._scored:
            reward = None if self._info.library == "tools" else self.total_reward
            if self._env and self._chat.is_scored_at_the_end:
                try:
                    reward = self._env.call("get_reward")
                except EnvShardError as error:
                    self._fail(error)
            elif self._env and not self._is_over:
                self._env.mark_scored()
            self._scored = [None if self.lost or self._failure else reward]
            note_return(self._info.id, self._scored[0] or 0.0)
        return self._scored[0]

    def _returns_not_to_beat(self) -> Iterator[float]:
        """TRL asks for a reward only when its whole batch has been played."""
        yield self.total_reward
        if self._batch is None:
            yield lowest_return(self._info.id)
        else:
            yield from (each._own_reward() or 0.0 for each in self._members())

    async def _use(self, action: Callable[[], Any]) -> Any:
        async with self._lock:  # TRL runs the tool calls of one message concurrently.
            return await asyncio.get_running_loop().run_in_executor(_threads, self._step, action)

    def _step(self, action: Callable[[], Any]) -> Any:
        if self._env is None or self._is_over:
            return "" if self.lost or self._failure else "The episode is over."
        self._scored = []
        try:
            observation, reward, terminated, truncated, info = self._env.step(action())
        except InvalidAction as error:
            raise ValueError(error.reason) from None
        except EnvShardError as error:
            self._fail(error)
            return ""
        self._chat.add_reward(reward)
        self._is_over = bool(terminated or truncated)  # The env stays, for reward functions.
        if are_blocks(observation):
            return with_images(observation)
        if self._info.library == "tools" and not is_picture(observation):
            return observation
        return self._chat.show(observation, info)

    def _fail(self, error: EnvShardError) -> None:
        if isinstance(error, EpisodeError) and self._setup.rules.is_a_loss(error):
            self.lost_cause = error.cause
        else:
            self._failure = error
        self._close()

    def _close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()


def environment_factory(
    pool: Pool | None = None,
    *,
    kwargs: dict[str, Any] | None = None,
    target: str | None = None,
    fault_reward: FaultReward = "lowest",
    seeds: Seeds = "group",
) -> type[ShardEnvironment]:
    """A class with the tools of the pool's env, or with the one tool `act` if it has none.

    Without a `pool`, it connects to `target`, or else to $ENVSHARD_TARGET.
    """
    rules = Rules(fault_reward, seeds)
    if pool is None:
        pool = connect(target_or_default(target))
    elif target is not None or not isinstance(pool, Pool):
        raise TypeError(
            f"pool must come from envshard.connect or envshard.local, not {pool!r}, and cannot go "
            "with a `target`"
        )
    return _make_class(_Setup(pool, kwargs, rules))


def log_losses(
    environments: Sequence[Any], log_metric: Callable[[str, float], None], **_: Any
) -> list[None]:
    """A reward function that gives no reward, and has TRL log a batch's lost episodes by cause."""
    ours = (each.lost_cause for each in environments if isinstance(each, ShardEnvironment))
    for name, count in count_losses(ours).items():
        log_metric(name, count)
    return [None] * len(environments)


def _make_class(setup: _Setup) -> type[ShardEnvironment]:
    info = setup.pool.env_info
    tools = [_tool(each["function"], info) for each in info.tools] or [_act(info)]
    members = {tool.__name__: tool for tool in tools} | {"_setup": setup, "_latest": [_Batch()]}
    made: Any = _Factory("ShardEnvironment", (ShardEnvironment,), members)
    return made  # type: ignore[no-any-return]


def _reduce(kind: Any) -> Any:
    """A factory's class is made again from its setup. A user's subclass pickles by name."""
    return (_make_class, (kind._setup,)) if "_setup" in vars(kind) else kind.__qualname__


copyreg.pickle(_Factory, _reduce)


def _tool(schema: dict[str, Any], info: EnvInfo) -> Any:
    async def tool(self: ShardEnvironment, /, **arguments: Any) -> Any:
        return await self._use(lambda: {"tool": schema["name"], "arguments": arguments})

    written, returns = (
        info.details.get(key, {}).get(schema["name"]) for key in ("tool_sources", "tool_returns")
    )
    return trl_tools.describe(tool, schema, written, returns)


def _act(info: EnvInfo) -> Any:
    async def act(self: ShardEnvironment, /, action: Any) -> Any:
        return await self._use(partial(self._chat.action, to_text(action)))

    how = Chat(info, {"seed": 0}).action_format or "Your move, as the task asks for it."
    parameters = {
        "properties": {"action": {"type": "string", "description": how}},
        "required": ["action"],
    }
    schema = {"name": "act", "description": "Take your next action.", "parameters": parameters}
    return trl_tools.describe(act, schema, None, None)
