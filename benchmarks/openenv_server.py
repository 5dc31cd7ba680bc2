"""An env of benchmarks/envs.py on OpenEnv's own server: `[async|blocking URL]`. Prints its port."""

import socket
import sys
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from benchmarks.envs import TEXT, AsyncJudged, Judged


class Move(Action):
    action: str


class Seen(Observation):
    text: str


class TextEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Seen:
        return Seen(text=TEXT)

    def step(self, action: Move, timeout_s: float | None = None, **_: Any) -> Seen:
        return Seen(text=TEXT, reward=0.0)

    @property
    def state(self) -> State:
        return State()


class Blocking(TextEnvironment):
    def __init__(self) -> None:
        super().__init__()
        self._env = Judged(sys.argv[2])

    def step(self, action: Move, timeout_s: float | None = None, **_: Any) -> Seen:
        return Seen(text=self._env.step(action.action)[0], reward=0.0)


class Async(TextEnvironment):
    def __init__(self) -> None:
        super().__init__()
        self._env = AsyncJudged(sys.argv[2])

    async def step_async(self, action: Move, timeout_s: float | None = None, **_: Any) -> Seen:
        return Seen(text=(await self._env.step(action.action))[0], reward=0.0)


if __name__ == "__main__":
    listener = socket.socket(proto=socket.IPPROTO_TCP)  # Named, so that asyncio sets TCP_NODELAY.
    listener.bind(("127.0.0.1", 0))
    listener.listen(1024)
    print(listener.getsockname()[1], flush=True)
    kind = {"async": Async, "blocking": Blocking}[sys.argv[1]] if sys.argv[1:] else TextEnvironment
    app = create_fastapi_app(kind, Move, Seen, max_concurrent_envs=256)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
