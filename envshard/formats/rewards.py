"""Rewards and flags that are by agent, or are no numbers."""

from numbers import Real
from typing import Any

import numpy as np


class AgentFlags(dict[Any, Any]):
    """`terminated` or `truncated` for each agent. The dict is true if it ends the episode."""

    def __init__(self, flags: Any = (), ends_episode: bool = False) -> None:
        super().__init__(flags)
        self._ends_episode = ends_episode

    def __bool__(self) -> bool:
        return self._ends_episode


def by_agent(terminated: Any, truncated: Any) -> tuple[AgentFlags, AgentFlags]:
    """Makes both flags `AgentFlags`, given that one or both are dicts.

    RLlib's `__all__` says that the episode has ended. Without that key, the episode ends when every
    agent is done.
    """
    if isinstance(terminated, AgentFlags):
        return terminated, truncated
    agents = terminated if isinstance(terminated, dict) else truncated
    ended, cut = (
        flags if isinstance(flags, dict) else dict.fromkeys([*agents, "__all__"], bool(flags))
        for flags in (terminated, truncated)
    )
    says_all = any(isinstance(each, dict) and "__all__" in each for each in (terminated, truncated))
    is_ended, is_cut = bool(ended.get("__all__")), bool(cut.get("__all__"))
    if not (says_all or is_ended or is_cut) and agents:
        is_over = all(ended.get(agent) or cut.get(agent) for agent in agents)
        is_cut = is_over and any(cut.values())
        is_ended = is_over and not is_cut
    return AgentFlags(ended, is_ended), AgentFlags(cut, is_cut)


def as_number(reward: Any) -> float:
    """What a reward adds to a return.

    Of numbered players only the first counts, since their rewards often cancel out. The rewards of
    named agents are added up.
    """
    if isinstance(reward, dict):
        return as_number(reward[0]) if 0 in reward else sum(map(as_number, reward.values()))
    if isinstance(reward, list | tuple | np.ndarray):
        return sum(map(as_number, reward.flat if isinstance(reward, np.ndarray) else reward))
    return float(reward) if isinstance(reward, Real | np.bool_) else 0.0
