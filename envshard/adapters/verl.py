"""A set of shards as a verl agent loop."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from envshard import EpisodeLost, InvalidAction, aio
from envshard.adapters import hydra
from envshard.adapters.chat import Chat
from envshard.adapters.libraries.base import Message
from envshard.adapters.rules import FaultReward, Rules, Seeds, count_losses, target_or_default
from envshard.adapters.verl_tokens import Rollout
from envshard.errors import Cause, EpisodeError

log = logging.getLogger("envshard")

# What verl adds to a row. These differ within a group, or from one epoch to the next.
_NOT_THE_DATASETS = frozenset(
    {"uid", "priority", "session_id", "global_steps", "agent_name", "raw_prompt", "dummy_tensor"}
)

_pools: dict[tuple[asyncio.AbstractEventLoop, str], "asyncio.Future[aio.Pool]"] = {}


class ShardAgentLoop(AgentLoopBase):  # type: ignore[misc,unused-ignore]
    """verl builds one for each sample. A lost episode is played again, up to `attempts` times."""

    def __init__(
        self,
        *args: Any,
        target: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        max_turns: int | None = None,
        attempts: int = 3,
        timeout: float = 60,
        fault_reward: FaultReward = "lowest",
        seeds: Seeds = "group",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if attempts < 1:
            raise ValueError(f"attempts must be 1 or more, not {attempts}")
        self._target, self._timeout, self._attempts = target_or_default(target), timeout, attempts
        self._env_kwargs, self._rules = hydra.plain(env_kwargs), Rules(fault_reward, seeds)
        multi_turn = getattr(self.rollout_config, "multi_turn", None)
        self._max_turns = max_turns or getattr(multi_turn, "max_assistant_turns", None)

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        pool, losses = await _pool_for(self._target, self._timeout), list[Cause | None]()
        row = _row_of(kwargs)
        while True:
            chat = Chat(pool.env_info, row, self._rules, _own_columns(row), kwargs.get("uid"))
            rollout = Rollout(self, sampling_params)
            opening = pool.episode(seed=chat.seed, options=chat.options, kwargs=self._env_kwargs)
            try:
                async with opening as episode:
                    losses.append(await self._play(episode, chat, rollout))
                return rollout.output(chat.total_reward, count_losses(losses))
            except EpisodeLost as error:
                losses.append(error.cause)
                if len(losses) == self._attempts:
                    raise
                log.warning("playing a sample again: %s", error)

    async def _play(self, episode: aio.Episode, chat: Chat, rollout: Rollout) -> Cause | None:
        """Returns the cause, if the episode got `fault_reward`."""
        await rollout.begin(chat.first_messages(episode.observation, episode.info))
        try:
            while (text := await rollout.generate()) is not None:
                began, before = time.monotonic(), chat.total_reward
                replies = await _act(episode, chat, text)
                rollout.note_turn(time.monotonic() - began, chat.total_reward - before)
                is_last = episode.done or not replies or rollout.turns == self._max_turns
                if is_last or not await rollout.add(replies):
                    break
            if chat.is_scored_at_the_end:
                chat.add_reward(await episode.call("get_reward"))
        except EpisodeError as error:
            chat.score_fault(error)
            return error.cause
        chat.finish()
        return None


async def _act(episode: aio.Episode, chat: Chat, text: str) -> list[Message]:
    replies: list[Message] = []
    try:
        for action in chat.actions(text):
            if not episode.done:
                observation, reward, *_, info = await episode.step(action)
                chat.add_reward(reward)
                replies += chat.reply(observation, info)
    except InvalidAction as error:
        replies += chat.refusal(error)
    return replies


def _row_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """verl's datasets keep their own columns, such as `seed`, at the top or in `extra_info`."""
    row = {name: value for name, value in given.items() if name not in _NOT_THE_DATASETS}
    extra = given.get("extra_info") or {}
    row |= {name: extra[name] for name in ("seed", "options") if name in extra and name not in row}
    return row | {"prompt": [dict(message) for message in given["raw_prompt"]]}


def _own_columns(row: dict[str, Any]) -> dict[str, Any]:
    """The row as its dataset has it. verl's `index` is 0 for a row that has none."""
    own = {name: value for name, value in row.items() if name != "index"}
    return {**(row.get("extra_info") or {}), **own}


async def _pool_for(target: str, timeout: float) -> aio.Pool:
    """One pool for each event loop, since a pool belongs to the loop that opened it."""
    key = asyncio.get_running_loop(), target
    if key not in _pools:
        _pools[key] = asyncio.ensure_future(aio.connect(target, timeout=timeout))
    connecting = _pools[key]
    try:
        return await asyncio.shield(connecting)
    except Exception:
        if _pools.get(key) is connecting:  # The next sample tries anew.
            del _pools[key]
        raise
