"""What a pool tells its user about its shards, their env and itself."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces import Space
from gymnasium.vector import AutoresetMode

from envshard.formats import spaces, values
from envshard.formats.descriptions import ServedEnv


@dataclass
class Stats:
    """What a pool has recovered from, and how long it has waited for envs, since it was opened."""

    replayed: int = 0
    moved: int = 0
    lost: int = 0
    reconnects: int = 0
    recreated_workers: int = 0
    waited_seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class ShardInfo:
    """One shard, as a pool last heard of it. `used` counts every client's slots."""

    name: str
    url: str
    slots: int
    used: int
    draining: bool


@dataclass(frozen=True)
class EnvInfo:
    """The env that a pool's shards serve, as made with their own `kwargs`."""

    id: str
    kwargs: dict[str, Any]
    client_kwargs: list[str]
    observation_space: Space[Any]
    action_space: Space[Any]
    native_autoreset_mode: AutoresetMode | None  # None unless it is a native vector env.
    concurrency: int  # How many env calls a shard runs at once.
    snapshots: str
    code: str | None  # The hash of the env's package, if it has files.
    library: str | None  # The library that the env comes from, unless it has Gymnasium's interface.
    tools: list[dict[str, Any]]
    takes_rows: bool  # Whether a reset's options are a whole row of a dataset.
    agents: list[Any]  # Empty unless there are several.
    agent_spaces: dict[Any, tuple[Space[Any], ...]]
    is_parallel: bool  # Whether all agents act at each step, and not in turns.
    details: dict[str, Any]  # Facts that only one library or protocol has. The keys may change.


def describe_env(env: ServedEnv, code: str | None) -> EnvInfo:
    about = values.decode(env.about)
    observation_space, action_space = map(spaces.build, values.decode(env.spaces))
    by_agent = about.pop("agent_spaces", {})
    return EnvInfo(
        id=env.id,
        kwargs=values.decode(env.kwargs),
        client_kwargs=list(env.client_kwargs),
        observation_space=observation_space,
        action_space=action_space,
        native_autoreset_mode=AutoresetMode(env.native_mode) if env.native_mode else None,
        concurrency=env.concurrency,
        snapshots=env.snapshots,
        code=code,
        library=about.pop("library", None),
        tools=about.pop("tools", []),
        takes_rows=about.pop("takes_rows", False),
        agents=about.pop("agents", []),
        agent_spaces={agent: tuple(map(spaces.build, own)) for agent, own in by_agent.items()},
        is_parallel=about.pop("is_parallel", False),
        details=about,
    )
