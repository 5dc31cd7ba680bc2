"""Episodes outlive their gateway: another goes on with them, and no step runs twice."""

import asyncio
import itertools
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import httpx
import pytest

from envpod.gateway.episodes import GatewayEpisodes, after_response
from envshard.protocol import GATEWAY_NAME
from tests.support.shards import free_port, wait_until

pytestmark = pytest.mark.slow


class Tally(gymnasium.Env):
    """It writes each step to a file, where one that runs twice shows."""

    observation_space, action_space = gymnasium.spaces.Discrete(10**6), gymnasium.spaces.Discrete(9)

    def __init__(self, is_picklable=True):
        self.lock = None if is_picklable else threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options, self.seed, self.steps, self.total = options, seed, 0, 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        self.total = (self.total * 7 + int(action + self.np_random.integers(9))) % 10**6
        if path := self.options.get("ledger"):
            with Path(path).open("a") as ledger:
                print(self.seed, self.steps, file=ledger)
        return self.total, 1.0, self.steps == self.options["length"], False, {}


TALLY = f"{__name__}:Tally"


def post(gateway, path, key=None, **body):
    url, headers = getattr(gateway, "url", gateway), {"Idempotency-Key": key} if key else {}
    return httpx.post(url + path, json=body, headers=headers, timeout=90, trust_env=False)


class Player:
    def __init__(self, gateway, seed, **options):
        self.local, self.steps = Tally(), 0
        self.local.reset(seed=seed, options={"length": options["length"]})
        self.id = post(gateway, "/v1/episodes", seed=seed, options=options).json()["id"]

    def ask(self, gateway):
        return post(gateway, f"/v1/episodes/{self.id}/step", str(self.steps), action=self.steps % 9)

    def step(self, gateway, retries=False):
        self.steps += 1
        while True:
            try:
                response = self.ask(gateway)
                break
            except httpx.TransportError:
                if not retries:
                    raise
        assert response.status_code == 200, response.text
        assert [*response.json().values()] == [*self.local.step(self.steps % 9)]
        return response.json()["terminated"]


@pytest.fixture(scope="module")
def games(module_shards):
    return module_shards.start("tests.support.envs:GuessingGame").ready()


def test_players_who_retry_go_through_killed_gateways_and_no_step_runs_twice(shards, tmp_path):
    servers = [shards.start(TALLY, "--no-replay").ready() for _ in range(2)]
    port, ledger, seeds = free_port(), tmp_path / "ledger", itertools.count()
    gateway, is_over = shards.gateway(servers, port=port).ready(), threading.Event()

    def play(_):
        while not is_over.is_set():
            try:
                player = Player(gateway, next(seeds), length=7, ledger=str(ledger))
            except httpx.TransportError:
                continue
            while not player.step(gateway, retries=True):
                pass

    def has_served():
        has_failed = any(each.done() for each in playing)
        return has_failed or gateway.metric('gateway_responses_total{code="200"}') > 40

    with ThreadPoolExecutor(8) as threads:
        playing = [threads.submit(play, each) for each in range(8)]
        try:
            for _ in range(4):
                wait_until(has_served)
                gateway.kill()
                gateway = shards.gateway(servers, port=port).ready()
        finally:
            is_over.set()
        [each.result() for each in playing]
    assert set(Counter(ledger.read_text().splitlines()).values()) == {1}
    assert gateway.metric("gateway_adopted_total") and not gateway.metric("gateway_lost_total")


@pytest.mark.parametrize(
    "flags", [(), ("--snapshots=never",), ('--kwargs={"is_picklable": false}',)], ids=str
)
def test_an_adopted_episode_still_outlives_its_shard_though_nobody_asks_meanwhile(shards, flags):
    shard = shards.start(TALLY, *flags).ready()
    gateway = shards.gateway([shard]).ready()
    players = [Player(gateway, seed, length=10**6) for seed in range(2)]
    for count in (400, 3):  # So many that the shard is given a new base.
        [players[0].step(gateway) for _ in range(count)]
        gateway.kill()
        gateway = shards.gateway([shard]).ready()
        wait_until(lambda: gateway.metric("gateway_adopted_total") == 2)  # noqa: B023
        shard.kill_worker()
        [each.step(gateway) for each in players]


def test_two_gateways_take_turns_at_an_episode_and_repeat_its_last_answer(shards):
    shard = shards.start(TALLY).ready()
    one, two = (shards.gateway([shard]).ready() for _ in range(2))
    player = Player(one, 0, length=6)
    for gateway, other in itertools.islice(itertools.cycle([(two, one), (one, two)]), 6):
        player.step(gateway)
        assert player.ask(other).json() == player.ask(gateway).json()
    path = f"/v1/episodes/{player.id}"
    assert post(two, f"{path}/step", "1", action=1).status_code == 409
    assert post(two, f"{path}/step", action=1).status_code == 404
    deleted = Player(one, 0, length=6)
    assert httpx.delete(f"{two.url}/v1/episodes/{deleted.id}", trust_env=False).status_code == 204
    assert deleted.ask(one).status_code == deleted.ask(two).status_code == 404
    wait_until(lambda: not shard.metric("slots_used"))


def test_the_death_of_both_gives_410_and_is_counted_once(shards):
    shard = shards.start(TALLY).ready()
    player = Player(old := shards.gateway([shard]).ready(), 0, length=9)
    old.kill()
    shard.kill_worker()
    new = shards.gateway([shard]).ready()
    assert [player.ask(new).status_code for _ in range(2)] == [410, 410]
    assert new.metric("gateway_lost_total") == 1
    assert post(new, f"/v1/episodes/{'0' * 48}/step", action=0).status_code == 404


def test_a_frozen_gateway_does_not_keep_its_episode_nor_a_copy_of_it(shards):
    shard = shards.start(TALLY).ready()
    old, new = (shards.gateway([shard]).ready() for _ in range(2))
    (player := Player(old, 0, length=9)).step(old)
    old.signal_all(signal.SIGSTOP)
    player.step(new)
    old.signal_all(signal.SIGCONT)
    player.step(old)
    assert shard.metric("slots_used") == 1


def test_a_games_step_that_was_cut_off_is_answered_and_not_run_again(shards, games, tmp_path):
    old = shards.gateway([games]).ready()
    os.mkfifo(fifo := tmp_path / "fifo")
    for name in ("cut", "answered", "reused"):
        post(old, "/reset", instance_id=name, secret=1, job_id="job")
    first = post(old, "/step", instance_id="answered", action="0").json()
    with ThreadPoolExecutor() as threads:
        threads.submit(post, old, "/step", instance_id="cut", action=f"wait {fifo}")
        with fifo.open("w"):  # It opens once the env is in its step. A second run would hang.
            old.kill()
    new, other = (shards.gateway([games]).ready() for _ in range(2))
    assert not post(new, "/step", instance_id="cut", action=f"wait {fifo}").json()["done"]
    assert post(new, "/step", instance_id="answered", action="0").json() != first
    post(other, "/reset", instance_id="reused", secret=2)
    for name, secret in (("cut", "1"), ("answered", "1"), ("reused", "2")):
        assert post(new, "/step", instance_id=name, action=secret).json()["done"]
    assert post(new, "/step", instance_id="unknown").status_code == 404


def test_a_step_with_no_key_gets_no_old_answer_though_its_gateway_died_in_answering(shards):
    async def answer_and_die():
        old = GatewayEpisodes(shard.url, None, 300, f"{GATEWAY_NAME}old")
        after_response.set([])  # Nobody calls these.
        for name in (names := [old.new_id(), old.new_id()]):
            await old.start(name, 0, {"length": 9})
            await old.step(name, 1)
        await old.close()
        return names

    shard = shards.start(TALLY).ready()
    same, other = (f"/v1/episodes/{name}/step" for name in asyncio.run(answer_and_die()))
    new = shards.gateway([shard]).ready()
    assert [post(new, same, action=1).status_code for _ in range(2)] == [410, 410]
    (local := Tally()).reset(seed=0, options={"length": 9})
    assert [*post(new, other, action=2).json().values()] == [*[*map(local.step, (1, 2))][1]]
    assert new.metric("gateway_lost_total") == 1 and shard.metric("slots_used") == 1


def test_a_leaving_gateway_serves_until_it_has_a_successor_and_not_until_its_games_end(
    shards, games
):
    ports = free_port(), free_port()
    flags = "--drain", 600, "--peers", ",".join(f"http://127.0.0.1:{port}" for port in ports)
    old = shards.gateway([games], *flags, port=ports[0]).ready()
    old.process.terminate()
    wait_until(lambda: old.metric("draining"))
    assert post(old, "/reset", instance_id="late", secret=1).headers["connection"] == "close"
    new = shards.gateway([games], *flags, port=ports[1]).ready()
    assert old.process.wait(60) == 0
    assert post(new, "/step", instance_id="late", action="1").json()["done"]


def test_a_step_that_outlasts_the_drain_gets_503(shards, games, tmp_path):
    gateway = shards.gateway([games], "--drain", 0.1).ready()
    os.mkfifo(fifo := tmp_path / "fifo")
    post(gateway, "/reset")
    with ThreadPoolExecutor() as threads:
        stepping = threads.submit(post, gateway, "/step", action=f"wait {fifo}")
        with fifo.open("w"):  # It opens once the env is in its step.
            gateway.process.terminate()
            assert stepping.result().status_code == 503


def test_an_episode_that_nobody_adopts_expires(shards):
    shard = shards.start(TALLY, "--idle=1").ready()
    Player(gateway := shards.gateway([shard]).ready(), 0, length=9)
    gateway.kill()
    wait_until(lambda: shard.metric("abandoned_gateway_slots_total") == 1)
    assert not shard.metric("slots_used")
