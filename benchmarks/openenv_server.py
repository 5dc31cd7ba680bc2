"""The text env of benchmarks/envs.py on OpenEnv's own server. Prints its port."""

import socket
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from benchmarks.envs import TEXT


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


if __name__ == "__main__":
    listener = socket.socket(proto=socket.IPPROTO_TCP)  # Named, so that asyncio sets TCP_NODELAY.
    listener.bind(("127.0.0.1", 0))
    listener.listen(128)
    print(listener.getsockname()[1], flush=True)
    app = create_fastapi_app(TextEnvironment, Move, Seen, max_concurrent_envs=64)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
