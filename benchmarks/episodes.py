"""Many independent episodes: through the asyncio client, and through the gateway."""

import asyncio
import json
import os
import re
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from typing import Any

import psutil

from benchmarks.measure import compare, interleave, python, row, running, serving
from envshard import aio

Step = Callable[[], Awaitable[Any]]


async def _rate(steps: Sequence[Step], seconds: float = 1.5) -> float:
    """Each episode steps at its own pace. Steps are counted in a window after all have begun."""
    ends: list[float] = []
    opens = time.perf_counter() + 0.3

    async def play(step: Step) -> None:
        while time.perf_counter() < opens + seconds:
            await step()
            ends.append(time.perf_counter())

    await asyncio.gather(*map(play, steps))
    return sum(opens <= end < opens + seconds for end in ends) / seconds


def text() -> None:
    from openenv import GenericEnvClient

    with ExitStack() as stack, asyncio.Runner() as runner:
        servers = [
            stack.enter_context(running(*python("benchmarks.openenv_server"))) for _ in range(2)
        ]
        urls = [f"http://127.0.0.1:{int(server.stdout.readline())}" for server in servers]

        async def start() -> tuple[Any, ...]:
            pool = await aio.local("benchmarks.envs:Text", shards=2)
            ours, theirs = [await pool.episode() for _ in range(64)], []
            for url in urls * 32:
                theirs.append(await GenericEnvClient(base_url=url).__aenter__())
                await theirs[-1].reset()
            return pool, ours, theirs

        pool, ours, theirs = runner.run(start())
        steps = {
            "EnvShard": [partial(each.step, "go") for each in ours],
            "OpenEnv on two servers": [partial(each.step, {"action": "go"}) for each in theirs],
        }
        rates = interleave(
            {name: lambda s=each: runner.run(_rate(s)) for name, each in steps.items()}
        )

        async def close() -> None:
            for each in (pool, *theirs):
                await each.close()

        runner.run(close())
    compare("text env, 64 episodes", rates, {"OpenEnv on two servers": "10x"})


async def _http_game(port: int) -> Step:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def post(path: str, body: Any) -> Any:
        data = json.dumps(body)
        writer.write(
            f"POST {path} HTTP/1.1\r\nHost: gateway\r\nContent-Type: application/json\r\n"
            f"Authorization: Bearer {os.environ['ENVSHARD_TOKEN']}\r\n"
            f"Content-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 20"), head
        return json.loads(await reader.readexactly(int(re.search(rb"length: (\d+)", head)[1])))

    started = await post("/v1/episodes", {"kwargs": {"low": 0.02}})
    return partial(post, f"/v1/episodes/{started['id']}/step", {"action": 0})


def sleepers() -> None:
    def share_of_ideal(work: str, steps: list[Step], target: str) -> None:
        (rates,) = interleave({work: lambda: runner.run(_rate(steps, 3))}).values()
        row(
            work,
            "share of the ideal 400 steps a second",
            [r / 400 for r in rates],
            "{:.1%}",
            target,
        )

    with serving(8) as urls, asyncio.Runner() as runner:

        async def start() -> tuple[aio.Pool, list[Step]]:
            pool = await aio.connect(urls, min_shards=8)
            return pool, [
                partial((await pool.episode(kwargs={"low": 0.02})).step, 0) for _ in range(64)
            ]

        pool, steps = runner.run(start())
        share_of_ideal("64 episodes of 20 ms steps, 8 shards", steps, "95%")
        runner.run(pool.close())
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        with running(*python("envpod", "gateway", ",".join(urls), "--port", port)) as gateway:
            while not psutil.Process(gateway.pid).net_connections():
                time.sleep(0.1)
            steps = [runner.run(_http_game(port)) for _ in range(64)]
            share_of_ideal("64 HTTP games of 20 ms steps, gateway to 8 shards", steps, "90%")


def crowd() -> None:
    """In a new process, since this one has memory that earlier sections freed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        fresh.submit(_crowd).result()


def _crowd() -> None:
    def resident(processes: list[psutil.Process]) -> int:
        return sum(each.memory_info().rss for each in processes)

    async def main() -> None:
        count, work = 16_384, "16,384 text episodes at once, 2 shards"
        async with aio.local("benchmarks.envs:Text", shards=2, slots=count // 2) as pool:
            sides = {
                "client": [psutil.Process()],
                "shard": psutil.Process().children(recursive=True),
            }
            before, began = (
                {name: resident(each) for name, each in sides.items()},
                time.perf_counter(),
            )
            episodes = await asyncio.gather(*(pool.episode() for _ in range(count)))
            results = await asyncio.gather(*(each.step("go") for each in episodes))
            assert sum(shard.used for shard in pool.shards) == len(results) == count
            row(work, "time to open and step all", [time.perf_counter() - began], "{:.1f} s")
            for name, each in sides.items():
                grown = (resident(each) - before[name]) / count / 1024
                row(work, f"memory for each, in the {name}", [grown], "{:.1f} KiB")

    asyncio.run(main())


SECTIONS = text, sleepers, crowd
