"""A text env whose reward comes from a judge behind an OpenAI-compatible endpoint. Needs httpx.

python examples/judged.py                       # with a stand-in judge on this machine
python examples/judged.py --endpoint http://HOST:8000/v1 --model NAME
"""

import argparse
import asyncio
import json
import os
import random
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx

import envshard

TOPICS = ["rivers", "bread", "chess", "thunder"]


class Haiku:
    """Its `step` is async, so one shard waits for many verdicts at once."""

    def __init__(self, endpoint: str, model: str) -> None:
        key = os.environ.get("OPENAI_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.model = model
        self.client = httpx.AsyncClient(base_url=endpoint, headers=headers, timeout=50)

    async def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.topic = random.choice(TOPICS)
        return f"Write one line about {self.topic}.", {}

    async def step(self, line: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        question = f"Topic: {self.topic}\nLine: {line}\nHow well does it fit, from 0 to 9?"
        request = {"model": self.model, "messages": [{"role": "user", "content": question}]}
        response = await self.client.post("/chat/completions", json=request)
        verdict = response.raise_for_status().json()["choices"][0]["message"]["content"]
        score = re.search(r"\d", verdict)
        return verdict, int(score[0]) / 9 if score else 0.0, True, False, {}

    async def close(self) -> None:
        await self.client.aclose()


class StandInJudge(BaseHTTPRequestHandler):
    """Takes a second, as a model would, and likes a line that names its topic."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        topic, line, _ = request["messages"][0]["content"].split("\n")
        time.sleep(1)
        verdict = "9" if topic.removeprefix("Topic: ") in line else "1"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    def log_message(self, *_: Any) -> None:
        pass


def start_stand_in() -> str:
    ThreadingHTTPServer.request_queue_size = 1024
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandInJudge)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


async def play(pool: envshard.aio.Pool, seed: int) -> float:
    async with pool.episode(seed=seed) as episode:
        _, reward, *_ = await episode.step("Slow rivers carry the smell of bread.")
        return reward


async def main(endpoint: str | None, model: str, episodes: int) -> None:
    kwargs = {"endpoint": endpoint or start_stand_in(), "model": model}
    async with envshard.aio.local(Haiku, shards=1, kwargs=kwargs) as pool:
        began = time.monotonic()
        rewards = await asyncio.gather(*(play(pool, seed) for seed in range(episodes)))
        seconds, mean = time.monotonic() - began, sum(rewards) / episodes
    print(f"{episodes} episodes on one shard in {seconds:.1f} s, mean reward {mean:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--endpoint")
    parser.add_argument("--model", default="judge")
    parser.add_argument("--episodes", type=int, default=64)
    asyncio.run(main(**vars(parser.parse_args())))
