"""PettingZoo's parallel envs, and its AEC envs, whose agents move in turns."""

from typing import Any

from envpod.worker.envs.libraries.base import Spaceless
from envshard.formats import spaces
from envshard.formats.rewards import AgentFlags


class Parallel(Spaceless):
    library = "pettingzoo"

    @property
    def core(self) -> Any:
        return self.inner.unwrapped

    async def about(self) -> dict[str, Any]:
        env, agents = self.inner, list(getattr(self.inner, "possible_agents", ()))
        own = {
            a: [*map(spaces.describe, (env.observation_space(a), env.action_space(a)))]
            for a in agents
        }
        return {"agents": agents, "agent_spaces": own, "is_parallel": type(self) is Parallel}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.inner.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, infos = self.inner.step(action)
        is_over, is_cut = not self.inner.agents, any(truncated.values())
        terminated = AgentFlags(terminated, is_over and not is_cut)
        truncated = AgentFlags(truncated, is_over and is_cut)
        return observations, dict(rewards), terminated, truncated, infos


class InTurns(Parallel):
    """Returns the next player's observation, and steps past the players who have left the game."""

    @property
    def observation_space(self) -> Any:  # type: ignore[override]
        return self._shared(self.inner.observation_space)

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        return self._shared(self.inner.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.inner.reset(seed=seed, options=options)
        return self._observe()

    def step(self, action: Any) -> Any:
        env = self.inner
        env.step(action)
        rewards, is_cut, seen = dict(env.rewards), any(env.truncations.values()), self._observe()
        while env.agents and self._has_left(env.agent_selection):
            env.step(None)
            if env.agents and not self._has_left(env.agent_selection):
                seen = self._observe()
        is_over = not env.agents
        return seen[0], rewards, is_over and not is_cut, is_over and is_cut, seen[1]

    def _has_left(self, agent: Any) -> bool:
        return bool(self.inner.terminations[agent] or self.inner.truncations[agent])

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        player = self.inner.agent_selection
        return self.inner.observe(player), {**self.inner.infos.get(player, {}), "player": player}

    def _shared(self, space_of: Any) -> Any:
        found = [*map(space_of, getattr(self.inner, "possible_agents", ()))]
        return found[0] if found and all(each == found[0] for each in found) else None
