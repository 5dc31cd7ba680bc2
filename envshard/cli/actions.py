"""What `run` and `check` give an env: random actions, and the options of its resets."""

import json
import random
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer
from gymnasium import spaces

from envshard import EnvInfo, RemoteVectorEnv
from envshard.formats.batches import ARRAY_SPACES, stack
from envshard.formats.spaces import is_opaque

Choices = Annotated[
    list[str] | None,
    typer.Option("--action", metavar="VALUE", help="Draw actions from these (repeatable)."),
]
JsonChoices = Annotated[
    list[str] | None,
    typer.Option("--action-json", metavar="JSON", help="The same, for actions that are not text."),
]
Options = Annotated[
    str, typer.Option(metavar="JSON", help="For every reset, such as a row of a dataset.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def sampler(
    envs: RemoteVectorEnv, choices: list[str] | None, as_json: list[str] | None
) -> Callable[[], Any]:
    space = envs.single_action_space
    if not (choices or as_json):
        _check_can_sample(space)
        envs.action_space.seed(0)
        return envs.action_space.sample
    options, rng = _read_all(space, choices, as_json), random.Random(0)
    return lambda: stack(space, rng.choices(options, k=envs.num_envs))


def env_sampler(
    env: EnvInfo,
    space: spaces.Space[Any],
    choices: list[str] | None,
    as_json: list[str] | None,
    seed: int,
) -> Callable[[Any], Any]:
    """A sampler for one env. It takes the last step's result, for the players and their masks."""
    if choices or as_json:
        options, rng = _read_all(space, choices, as_json), random.Random(seed)
        return lambda _: rng.choice(options)
    by_agent = {agent: own[1] for agent, own in env.agent_spaces.items()}
    for at, each in enumerate(by_agent.values() or [space]):
        _check_can_sample(each)
        each.seed(seed + 1000 * at)

    def sample(last: Any) -> Any:
        seen, _, terminated, truncated, info = last
        if not by_agent:
            return space.sample()
        if not env.is_parallel:
            return _legal(by_agent[info["player"]], seen, info)
        endings = (each for each in (terminated, truncated) if isinstance(each, dict))
        gone = {agent for flags in endings for agent, has_left in flags.items() if has_left}
        playing = (agent for agent in seen if agent in by_agent and agent not in gone)
        return {agent: _legal(by_agent[agent], seen[agent], info.get(agent)) for agent in playing}

    return sample


def _legal(space: spaces.Space[Any], *sources: Any) -> Any:
    for source in sources:
        if isinstance(source, dict) and "action_mask" in source:
            return space.sample(np.asarray(source["action_mask"], np.int8))
    return space.sample()


def _check_can_sample(space: spaces.Space[Any]) -> None:
    if is_opaque(space):
        raise ValueError(
            "this env's actions cannot be sampled; give some with --action VALUE or "
            "--action-json JSON (repeatable)"
        )


def _read_all(
    space: spaces.Space[Any], choices: list[str] | None, as_json: list[str] | None
) -> list[Any]:
    options = [_read(space, text) for text in choices or ()]
    for text in as_json or ():
        try:
            options.append(
                _read(space, text) if isinstance(space, ARRAY_SPACES) else json.loads(text)
            )
        except json.JSONDecodeError as error:
            raise ValueError(f"--action-json {text} is not JSON: {error}") from None
    return options


def _read(space: spaces.Space[Any], text: str) -> Any:
    """Text stays text, such as `[1]` for a game, unless the space holds numbers."""
    if not isinstance(space, ARRAY_SPACES):
        return text
    try:
        if space.contains(action := np.array(json.loads(text), space.dtype)):
            return action[()]  # A scalar, if it has no shape.
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"--action {text} is not in {space}")


def check_has_row(env: EnvInfo, options: dict[str, Any]) -> None:
    if env.library == "skyrl_gym" and not options:
        raise ValueError("this env starts from a row of a dataset; give one with --options JSON")
