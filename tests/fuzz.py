"""`make fuzz`: each of our parsers must refuse bad input with its own error, and nothing else.

Each is searched uncompiled, where atheris sees what an input covers. Those that reach C are then
run again from the inputs found, on the data plane that hack/fuzz builds with AddressSanitizer.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris
import gymnasium
import msgspec
import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.vector import AutoresetMode

from envshard.core.history.plans import plans_for
from envshard.net import compression

with atheris.instrument_imports(include=["envshard", "envpod"]):
    from envpod import unpack
    from envpod.api import guard
    from envpod.settings import Settings
    from envpod.worker.envs.libraries import tool_schemas
    from envpod.worker.protocol import shard as _  # noqa: F401 (to instrument it)
    from envshard import InvalidAction, ProtocolError, compiled
    from envshard.adapters import chat
    from envshard.core.history.journal import Journal, Keep
    from envshard.core.history.log import Log
    from envshard.core.recovery import saving
    from envshard.core.shards.link import Endpoint, Link
    from envshard.core.steps.blocks import Block, Owner
    from envshard.core.steps.flights import Flights
    from envshard.deploy import packing
    from envshard.formats import checkpoints as checkpoint_format
    from envshard.formats import columns, layouts
    from envshard.formats import spaces as space_format
    from envshard.formats import values as value_format
    from envshard.formats.batches import Joiner
    from envshard.formats.entries import Call, Reset
    from envshard.net import proxies
    from envshard.protocol import frames
    from envshard.protocol import messages as m
    from envshard.protocol import websocket as framing
    from envshard.protocol.request_frames import Actions, RequestFrame
    from envshard.rollout import View
    from envshard.sync.results import Results
    from envshard.targets.parsing import parse_target

from tests.recovery.simulation import Wire, hello, in_buffer, new_shard
from tests.support.projects import write
from tests.support.shards import ROOT

SECONDS, MEMORY_MIB = int(os.environ.get("FUZZ_SECONDS", 120)), 1024


EVERY_TAG = {
    "a": [(1.5,), {2}, frozenset(), {3: None}, np.float32(1), 2**70, "\ud83d", bytearray(1), 1j],
    "b": [
        np.array([None]),
        gym_spaces.GraphInstance(np.ones(1), None, None),
        np.random.default_rng(0),
    ],
    "c": gym_spaces.Tuple(
        [gym_spaces.Text(2, charset="a"), gym_spaces.Dict(x=gym_spaces.MultiBinary(2))]
    ),
    "d": np.float64(1),
    "unknown": Ellipsis,
}


class Echo(gymnasium.Env):
    def __init__(self):
        self.metadata = {"render_modes": []}
        self.observation_space, self.action_space = (
            gym_spaces.Box(0, 9, (2,)),
            gym_spaces.Discrete(3),
        )
        for each in (self.observation_space, self.action_space):
            each.seed(0)
        super().reset(seed=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), EVERY_TAG if options else {}

    def step(self, action):
        return np.full(2, action, np.float32), 0.5, action == 2, False, {}


def websocket(data):
    reader = framing.FrameReader(masked=len(data) % 2 == 0)
    with suppress(ProtocolError):
        while data:
            reader.make_space()
            count = min(reader.input.capacity - reader.input.size, 7)
            reader.input.append(data[:count])
            data = data[count:]
            while reader.next():
                reader.data.take(reader.at, reader.stop - reader.at)


def messages(data):
    with suppress(ProtocolError):
        m.decode_replies(data)
    with suppress(ProtocolError):
        requests = m.decode_requests(data)
        shard, wire = new_shard(Echo, Settings("echo"), "worker"), Wire(None)
        shard.receive(
            wire,
            [
                hello(),
                m.Open(1, b"\x80", False),
                *requests,
            ],
        )
        shard.scheduler.work()


def _greeted(shard, client):
    wire = Wire(None)
    opens = [m.Open(slot, b"\x80", False) for slot in (1, 2)]
    shard.receive(wire, [hello(client), *opens])
    return wire


def _ask(shard, wire, message):
    wire.down.clear()
    shard.scheduler.receive(wire, *in_buffer(message))
    while shard.scheduler.work():
        pass
    return [each for each in wire.down if each[:1] == b"\xc1"]


def _request(seq, actions=None, then_reset=False, shared=None):
    frame, loaded = RequestFrame([1, 2], [0, 1]), Actions()
    loaded.load(actions, None if actions else dict.fromkeys((0, 1), Reset(seed=b"\x01")))
    frame.write(loaded, None, None, shared)
    frames.stamp(frame.data, seq, frames.pack_flags(False, then_reset))
    return frames.to_bytes(frame.data)


def request_frames(data):
    """Whatever one client sends, another is answered."""
    shard = new_shard(Echo, Settings("echo"), "worker", host_clock=lambda: 0)
    sender, bystander = _greeted(shard, "a"), _greeted(shard, "b")
    with suppress(ProtocolError):
        _ask(shard, sender, data)
    assert len(_ask(shard, bystander, _request(1))) == 1


def reply_frames(data):
    """As the reply to a step of two rows, all the way into a batch and the journals."""
    link, results, log = Link(Endpoint("a", "a", "a"), "c", 0), Results(2), Log(print)
    owner = Owner(None, log, results, AutoresetMode.NEXT_STEP, True)
    for index in (0, 1):
        owner.slots[index] = SimpleNamespace(owner=owner, index=index)
        log.journals[index] = Journal(Keep.LAST)
    control = SimpleNamespace(
        route=lambda *_: [Block([*owner.slots.values()], link, [1, 2], [0, 1])],
        on_events=lambda _, rows, reply, __: results.put(rows, reply),
        on_items=lambda *_: None,
    )
    flights = Flights(control)
    results.expect([0, 1])
    results.observations.bind = Joiner(gym_spaces.Box(0, 9, (2,))).plan
    flights.step(owner, [0, 1], [b"\x01", b"\x01"])
    with suppress(ProtocolError):
        flights.receive(link, *in_buffer(data))
        log.cut()
        results.take_whole([0, 1], [])


def compressed(data):
    with suppress(ProtocolError):
        compression.expand(*in_buffer(data), in_buffer(b"")[0])


def values(data):
    with suppress(ProtocolError):
        value_format.encode_info(value_format.decode(data))


def spaces(data):
    with suppress(ProtocolError):
        space_format.describe(value_format.decode(b"\x92\xa5space" + data))


def records(data):
    with suppress(ProtocolError):
        layout = layouts.named(data)
        if layout.width < 2**16:
            columns.encoded(columns.pack(layout, 2, bytes(2 * layout.width)))


def checkpoints(data):
    with suppress(ValueError):
        checkpoint_format.decode(data)
    try:
        checkpoint = checkpoint_format.decode_body(data)  # As if its checksum were right.
    except ValueError:
        return
    for slot in checkpoint.slots:
        if not any(mark.roots for mark in slot.marks):
            saving.fill(journal := Journal(Keep.LAST), slot, 0, "never", {})
            list(plans_for(journal))


def targets(data):
    with suppress(ValueError):
        parse_target(data.decode(errors="surrogateescape"))


def shifts(data):
    with suppress(ValueError):
        View("obs", data.decode(errors="surrogateescape"))


def archives(data):
    for packed in (data, gzip.compress(data, 0)):
        with tempfile.TemporaryDirectory() as outer:
            with suppress(ValueError, OSError):
                unpack.extract(packed, Path(outer, "code"))
            assert {each.name for each in Path(outer).iterdir()} <= {"code"}


def gitignores(data):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), {".gitignore": data, "a/b.py": "", "c": ""})
        packing.pack(Path(folder))


def proxy_settings(data):
    text = data.decode(errors="surrogateescape")
    for host in ("a.test", "10.0.0.1", "fd00::1"):
        proxies.is_exempt(host, 443, text)
    with suppress(ValueError):
        proxies.choose("https://a.test", text or "a")


def requests(data):
    if not guard.find_excess(data):
        with suppress(ValueError):  # What the guard lets through must not raise RecursionError.
            json.loads(data)


def model_outputs(data):
    for space, offered in (
        (gym_spaces.Box(0, 1, (2,)), []),
        (gym_spaces.Discrete(3), []),
        (None, [{}]),
    ):
        env = SimpleNamespace(
            action_space=space,
            tools=offered,
            library="",
            details={},
            takes_rows=False,
            is_parallel=False,
        )
        with suppress(InvalidAction):
            chat.Chat(env, {"seed": 0}).actions(data.decode(errors="replace"))


def docstrings(data):
    def tool(amount: int) -> int: ...

    tool.__doc__ = data.decode(errors="replace")
    tool_schemas.schema("tool", tool)


def seeds():
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), {"a/b.py": "x", "long" * 30: ""})
        packed = packing.pack(Path(folder)).data
    box, discrete = gym_spaces.Box(0, 1, (2,)), gym_spaces.Discrete(3)
    parts = [gym_spaces.Sequence(box, stack=True), gym_spaces.Graph(box, discrete), EVERY_TAG["c"]]
    parts += [gym_spaces.OneOf([box]), gym_spaces.MultiDiscrete([2]), box, discrete]
    replay = m.Replay(1, 2, False, [Reset(), b"\x01", Call(name="render", arguments=b"\xc0")])
    items = (
        hello(),
        m.Describe(1, 1, False),
        replay,
        m.Save(1, 2, False),
        m.Failed(1, 1, "raised", ""),
    )
    kinds = np.int64(2), np.ones((2, 1), ">f4"), {"a": (1, 2.0)}
    packed_steps = [layouts.pack(each) for each in kinds]
    steps = [columns.pack(kind, 2, 2 * record) for kind, record in packed_steps] + [[b"\x02"] * 2]
    asked = [_request(1), *(_request(1, each, flag) for each in steps for flag in (False, True))]
    asked.append(_request(1, shared=(m.SharedMemory(os.getpid(), 0, "", b"", 2), [0, 1])))
    answers = []
    for request in asked:
        shard = new_shard(Echo, Settings("echo"), "worker", host_clock=lambda: 0)
        answers += _ask(shard, _greeted(shard, "a"), request)
    return {
        request_frames: asked,
        reply_frames: answers,
        websocket: [framing.header(2, size, True) + bytes(size) for size in (2, 200)],
        compressed: [b"\xc2\x01\0\0\0\x02\0\0\0\x10a"],
        messages: [m.encode([item])[0] for item in items],
        values: [*map(value_format.encode_info, [*EVERY_TAG["a"], *EVERY_TAG["b"], np.eye(2)])],
        spaces: [
            msgspec.msgpack.encode(msgspec.msgpack.decode(value_format.encode(p))[1]) for p in parts
        ],
        records: [layouts.pack({"a": (1, 2.0, np.eye(2)), "b": np.int8(1)})[0].name],
        checkpoints: [path.read_bytes()[19:-32] for path in ROOT.glob("tests/*/**/*.bin")],
        model_outputs: [b'<tool_call>{"name": "a", "arguments": {}}</tool_call>', b"So [0.5, 1]"],
        docstrings: [b"Add.\n\nArgs:\n    amount (int): How much.\n\nReturns:\n    The sum."],
        archives: [packed, gzip.decompress(packed)[:3072]],
        gitignores: [b"*.py\n!a/**\n/c\n[a-c]?\\ "],
        proxy_settings: [b"http://u:p@h:1", b".a.test,10.0.0.0/8,[fd00::1]:443"],
        requests: [json.dumps({"instance_id": "a", "params": {"session_id": 1}}).encode()],
        targets: [b"k8s://a/b", b"dns://a:1", b"http://[::1]:1/x,https://b"],
        shifts: [b"-3:0", b"-8:-2:2"],
    }


def search(parser, corpus, **variables):
    limits = f"-max_total_time={SECONDS}", f"-rss_limit_mb={MEMORY_MIB}", "-timeout=10"
    flags = *limits, "-verbosity=0", "-print_final_stats=1", "-artifact_prefix=build/"
    command = sys.executable, "-m", "tests.fuzz", "--run", parser.__name__, corpus, *flags
    subprocess.check_call(command, env=os.environ | variables)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--run"]:
        assert (compiled.STATE == "compiled") == ("libasan" in os.environ.get("LD_PRELOAD", ""))
        del sys.argv[1]
        atheris.Setup(sys.argv[1:], globals()[sys.argv[1]])
        atheris.Fuzz()
    Path("build").mkdir(exist_ok=True)
    for parser, examples in seeds().items():
        if parser.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as corpus:
                for number, example in enumerate(examples):
                    Path(corpus, str(number)).write_bytes(example)
                search(parser, corpus)
                if parser in (websocket, request_frames, reply_frames, messages, records):
                    sanitized = {"LD_PRELOAD": os.environ["SANITIZER"], compiled.VARIABLE: ""}
                    # Python's own allocator would hide small overruns.
                    search(parser, corpus, **sanitized, PYTHONMALLOC="malloc")
