"""Whatever one set's spec or pods say, the operator goes on serving another set."""

import asyncio
import base64
import itertools
import json
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from envshard_operator.monitoring import Metrics
from envshard_operator.reconcile import Reconciler
from envshard_operator.scaling import autoscaler, loads
from envshard_operator.workqueue import Key, WorkQueue
from tests.operator.sets import DEFAULTS, SCHEMA, shard_set
from tests.support.strategies import seeded

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["containers", "volumes", "name", "env", "imagePullSecrets", "a"]),
            inner,
        )
    ),
    max_leaves=8,
)


def admitted(schema):
    """A few more, since the schema's patterns and rules are left out."""
    if schema.get("x-kubernetes-preserve-unknown-fields"):
        return JSON.filter(lambda each: isinstance(each, dict) or "type" not in schema)
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if "properties" in schema:
        parts = {name: admitted(part) for name, part in schema["properties"].items()}
        required = {name: parts.pop(name) for name in schema.get("required", ())}
        return st.fixed_dictionaries(required, optional=parts)
    return {
        "object": lambda: st.dictionaries(st.text(), admitted(schema["additionalProperties"])),
        "array": lambda: st.lists(admitted(schema["items"]), max_size=2),
        "integer": lambda: st.integers(schema["minimum"], schema["maximum"]),
        "boolean": st.booleans,
        "string": st.text,
    }[schema["type"]]()


class Cluster:
    """Stands for the API server. Each set has one running pod, at this machine's address."""

    def __init__(self, **specs):
        self.objects, self.numbers = {}, itertools.count()
        for name, spec in specs.items():
            made = shard_set(**spec) | {"kind": "EnvShardSet", "status": {}}
            made["metadata"] |= {"name": name, "uid": name}
            if "autoscale" in spec:
                del made["spec"]["shards"]
            self.objects["EnvShardSet", name] = made
        self.changed = asyncio.Event()

    async def get(self, kind, namespace, name):
        return self.objects.get((kind, name))

    async def find(self, kind, namespace, labels):
        running = [{"name": "envpod", "state": {"running": {}}, "ready": True}]
        status = {"podIP": "127.0.0.1", "containerStatuses": running}
        return [{"metadata": {"name": "pod"}, "status": status}] if kind == "Pod" else []

    async def apply(self, obj):
        obj = json.loads(json.dumps(obj))
        obj["metadata"] |= {"uid": "", "generation": 1, "resourceVersion": str(next(self.numbers))}
        if "stringData" in obj:
            obj["data"] = {k: b64(text) for k, text in obj["stringData"].items()}
        self.objects[obj["kind"], obj["metadata"].get("name")] = obj
        return obj

    create = apply

    async def annotate(self, *_):
        pass

    async def write_status(self, obj, status):
        obj["status"] = {name: part for name, part in status.items() if part is not None}
        self.changed.set()

    def reason(self, name):
        conditions = self.objects["EnvShardSet", name]["status"].get("conditions")
        return conditions and conditions[0]["reason"]

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                self.changed.clear()
                await self.changed.wait()


def b64(text):
    return base64.b64encode(text.encode()).decode()


@asynccontextmanager
async def operating(cluster, answer=b""):
    """Gives a queue that gets an item for each request to a pod."""
    asked = asyncio.Queue()

    async def pod(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer)
            asked.put_nowait(None)
        writer.close()

    server = await asyncio.start_server(pod, "127.0.0.1", 0)
    async with server, aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loads, "PORT", server.sockets[0].getsockname()[1])
            patch.setattr(autoscaler, "_POLL_SECONDS", 0.001)
            reader, queue = loads.PodReader(session), WorkQueue(lambda key: own.reconcile(key))
            scaler = autoscaler.Autoscaler(reader, queue.add)
            own = Reconciler(cluster, DEFAULTS, reader, scaler, Metrics())
            tasks = [group.create_task(each) for each in (scaler.run(), queue.work())]
            queue.add(Key("team", "odd"))
            yield asked
            queue.add(Key("team", "plain"))
            await cluster.until(lambda: cluster.reason("plain") == "RollingOut")
            [task.cancel() for task in tasks]


def metrics(text):
    return b"HTTP/1.1 200 OK\r\n\r\n" + text.encode(errors="surrogatepass")


SAMPLES = st.builds(
    "envshard_{} {}\n".format,
    st.sampled_from(["slots_used", "slots_wanted", "busy_ratio", "resets_total"]),
    st.floats() | st.integers() | st.text(),
)


@seeded(40)
@given(st.binary() | st.lists(SAMPLES).map("".join).map(metrics))
@example(metrics("envshard_slots_used 1\nenvshard_busy_ratio 1e308"))
def test_any_bytes_from_a_pod(answer):
    async def scenario():
        cluster = Cluster(odd={"autoscale": {"maxShards": 3}}, plain={})
        async with operating(cluster, answer) as asked:
            [await asked.get() for _ in range(3)]
        assert cluster.reason("odd") != "OperatorError"

    asyncio.run(scenario())


@seeded(60)
@given(admitted(SCHEMA["properties"]["spec"]))
def test_any_spec_gets_a_status(spec):
    async def scenario():
        cluster = Cluster(odd=spec, plain={})
        async with operating(cluster):
            await cluster.until(lambda: cluster.reason("odd"))

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("spec", "answer", "reason"),
    [
        ({"autoscale": {"maxShards": 3}}, "envshard_slots_used " + "9" * 400, "LoadUnknown"),
        ({"env": {"id": "a", "kwargsJson": "[1]"}}, "", "InvalidSpec"),
        ({"env": {"id": "a", "kwargs": {"a": json.loads("[" * 99 + "]" * 99)}}}, "", "InvalidSpec"),
    ],
)
def test_the_set_that_is_at_fault_is_named(spec, answer, reason):
    async def scenario():
        cluster = Cluster(odd=spec, plain={})
        async with operating(cluster, metrics(answer)):
            await cluster.until(lambda: cluster.reason("odd") == reason)

    asyncio.run(scenario())
