"""What clients and shards say to each other. Fields of type `bytes` hold encoded values.

Fields travel by position. Any change to them needs a new `VERSION`.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

import msgspec

from envshard.errors import Cause as Cause
from envshard.errors import ProtocolError
from envshard.formats import MALFORMED, MAX_MESSAGE_BYTES, RELEASE, Count
from envshard.formats.descriptions import ServedEnv
from envshard.formats.entries import Call, Origin, Reset
from envshard.protocol import VERSION

MAX_NAME_LENGTH = 200


class Item(msgspec.Struct, array_like=True, gc=False, tag=str.lower):
    """A message is an array of these."""


class Hello(Item):
    """Every version of the protocol begins with the first two fields."""

    version: int
    release: str
    client: Annotated[str, msgspec.Meta(min_length=16, max_length=128)]
    slots: list[Count]
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] = ""


class Wait(Item):
    count: Count
    ticket: float
    backlog: Count = 0  # All the slots that the client waits for. An autoscaler reads it.


class Open(Item):
    slot: Count
    kwargs: bytes
    reuse: bool
    width: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 1  # Above 1 for a native vector env.
    index: Count | None = None  # What the caller knows the slot by, to label the env's output.
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w-]{0,64}\Z")] = ""  # See `episode_id`.
    begun: Count = 0
    origin: Origin | None = None


class Lost(Item):
    """For the shard's metrics. Only a client knows whether an episode could be recovered."""

    cause: Cause
    count: Count


class Close(Item):
    slot: Count


class Handover(Item):
    """Comes before the `Close` of an env that is not replayable, and may have been handed over."""

    slot: Count
    is_replaced: bool  # Another instance owns the env's resources, so the env must not be closed.


class CloseAndConfirm(Close):
    """Asks for `Closed`, once the env's own `close` has returned."""


Name = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
"""The SHA-256 of what HTTP clients call an episode."""


class Keep(Item):
    """Has the shard keep what another gateway needs to go on with an episode."""

    name: Name
    slot: Count  # 0 once the episode has ended.
    # How many steps the episode has been asked for. If this has grown, the next frame is that step.
    step: Count
    parts: list[bytes]
    replaces: bool  # Otherwise the parts are added to those that the shard has.
    is_answering: bool  # While this client lives, no other may adopt the episode.


class Find(Item):
    name: Name


class Adopt(Item):
    """Refused with `Taken` if the episode has changed since `Found` gave this version."""

    name: Name
    slot: Count
    version: Count
    repeats: bool  # The next frame is the last step again, which is then not run twice.


class Forget(Item):
    name: Name


class SlotRequest(Item):
    slot: Count
    seq: Count
    announce: bool


class Describe(SlotRequest):
    pass


class Invoke(SlotRequest):
    call: Call


class LoadSnapshot(Item):
    data: bytes  # Empty if this item only brings blobs for the next `LoadSnapshot`.
    blobs: list[bytes] = []


ReplayEntry = bytes | Reset | Call | LoadSnapshot


class Replay(SlotRequest):
    entries: list[ReplayEntry]
    is_strict: bool = False  # Everything that a reset with a note makes must match the note.


class Save(SlotRequest):
    """Asks for a snapshot, with which the slot is about to move."""

    is_whole: bool = False  # Send all the snapshot's blobs, even those sent before.


Asked = Describe | Invoke | Replay | Save
"""Requests for one slot that are neither a step nor a reset."""


class SharedMemory(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A batch of the client's, into which a shard on its machine may write observations."""

    pid: Count
    fd: Count
    secret: str
    layout: bytes
    count: Count


class Welcome(Item):
    incarnation: str
    env: ServedEnv
    slots: list[Count]  # This client's slots that the shard still holds.
    capacity: Count
    slots_per_client: Count
    lease: float


class Usage(msgspec.Struct):
    """One client's slots on a shard. It is also the JSON of /v1/clients."""

    name: str
    slots: Count
    free_in: Count | None = None  # The seconds left of its lease, if the client has departed.
    client: int = 0  # See `client_mark`.


class Load(Item):
    others: Count
    allowance: Count
    draining: bool
    usages: list[Usage] = []  # The largest holders. Sent only to a client that waits.


class Opened(Item):
    slot: Count
    granted: bool


class Closed(Item):
    slot: Count


class Found(Item):
    name: Name
    state: Literal["unknown", "moved", "busy", "running", "ended"]
    version: Count = 0
    step: Count = 0
    parts: list[bytes] = []


class Taken(Item):
    """Another gateway has adopted the episode, or another episode has taken its name."""

    name: Name


class Orphans(Item):
    """Episodes whose gateway is gone."""

    names: list[Name]


class Refusal(Item):
    message: str


class Caution(Item):
    """A warning for the user."""

    message: str


class SlotReply(Item):
    slot: Count
    seq: Count


class Running(SlotReply):
    pass


class Described(SlotReply):
    spaces: bytes
    details: bytes


class Snapshot(msgspec.Struct, array_like=True, gc=False):
    data: bytes = b""
    count: Count = 0  # How many resets, steps and calls of its episode came before it.
    problem: str | None = None  # Why no snapshot could be taken.
    roots: list[bytes] = []  # The digests of the root blobs. The snapshot needs all they lead to.
    blobs: list[bytes] = []  # The blobs that the env's previous snapshot, given or loaded, lacked.
    is_periodic: bool = False  # The steps since the previous snapshot may be run again, as a check.
    is_doubtful: bool = False  # The snapshot may lack state, so a replay is tried first.


Final = tuple[bytes, bytes, bytes, bytes]
"""An observation and an info, each as a layout and a record, or as no layout and a value."""


class Event(msgspec.Struct, array_like=True, gc=False):
    """What only some rows of a reply's frame have."""

    at: Count = 0
    final: Final | None = None  # The last observation and info before a `then_reset`.
    snapshot: Snapshot | None = None
    score: bytes | None = None  # A reward that is no number, and the flags if they are by agent.
    spaces: bytes | None = None  # The env's spaces, if a reset has changed them.
    note: bytes | None = None  # The env's lasting state, to be kept as the reset's `note`.


class Returned(SlotReply):
    value: bytes
    changed: bool
    snapshot: Snapshot | None = None
    test_output: str = ""  # A tool class's attribute of that name, after `get_reward`.


class Saved(SlotReply):
    snapshot: Snapshot


class Replayed(SlotReply):
    count: Count
    checksum: int


Ending = Literal["final", "retry", "before", "given up"]
"""How an env ended. "final": this request ended it, and must not be retried. "retry": this request
ended it, and may be tried once more. "before": the env was gone before this request. "given up":
the env raised `LoseEpisode`."""


class Failed(SlotReply):
    """The kind `timeout` stands for any request after which the slot has no env."""

    kind: Literal["raised", "attribute", "value", "request", "timeout", "action", "state"]
    message: str
    traceback: str = ""
    changed: bool = False  # Whether the env may have changed, so that the request is journalled.
    snapshot: Snapshot | None = None
    cause: Cause = "timeout"
    ending: Ending = "final"


class Death(msgspec.Struct):
    """How a worker ended, and whose slot it was running, if anyone's."""

    incarnation: str
    cause: str  # Completes a sentence that begins with "the worker".
    kind: Cause = "shard"  # Any other kind means that the running call ended the worker.
    client: int = 0  # See `client_mark`. It is -1 if several calls were running.
    slot: int = 0


class Health(msgspec.Struct):
    """The JSON of /healthz. It is how a client finds out that a shard has another protocol."""

    name: str
    incarnation: str
    serving: bool
    call_seconds: float
    deaths: list[Death]
    release: str = "0.1.0"
    protocol: int = 1
    code: str | None = None
    tls: bool = False  # Whether TLS is required for all but probes and metrics.
    offers_tls: bool = False


Managing = Hello | Wait | Open | Lost | Handover | Close | CloseAndConfirm
Keeping = Keep | Find | Adopt | Forget
Request = Managing | Keeping | Asked
Answer = Described | Returned | Saved | Replayed | Failed
OfKept = Found | Taken | Orphans
Reply = OfKept | Welcome | Load | Opened | Closed | Refusal | Caution | Running | Answer

_encode = msgspec.msgpack.Encoder().encode
_requests = msgspec.msgpack.Decoder(list[Request]).decode
_replies = msgspec.msgpack.Decoder(list[Reply]).decode


def encode(items: Sequence[Item]) -> list[bytes]:
    """One message, or as many as it takes to keep each under the limit."""
    data = _encode(items)
    if len(data) <= MAX_MESSAGE_BYTES or len(items) == 1:
        return [data]
    del data
    return encode(items[: len(items) // 2]) + encode(items[len(items) // 2 :])


def to_messages(items: Sequence[Item]) -> list[list[bytes]]:
    """As `encode`, with each message as a list of one piece."""
    return [[message] for message in encode(items)]


def decode_requests(data: bytes | memoryview) -> list[Request]:
    try:
        return _requests(data)
    except MALFORMED as error:
        with suppress(*MALFORMED, ValueError, TypeError, LookupError):
            name, version, release, *_ = msgspec.msgpack.decode(data)[0]
            if name == "hello":  # The hello of another version may have other fields.
                check_client(int(version), str(release))
        raise ProtocolError(f"malformed message: {error}") from None


def decode_replies(data: bytes | memoryview) -> list[Reply]:
    try:
        return _replies(data)
    except MALFORMED as error:
        raise ProtocolError(f"malformed message: {error}") from None


def check_client(version: int, release: str) -> None:
    """In a shard. Raises ProtocolError unless the client speaks this version."""
    if version != VERSION:
        # In version 1, that field of the hello holds the client's secret.
        theirs = "0.4.0 or earlier" if version == 1 else release[:40]
        raise _mismatch(theirs, version, RELEASE, VERSION)


def check_shard(health: Health) -> None:
    """In a client. Raises ProtocolError unless the shard speaks this version."""
    if health.protocol != VERSION:
        raise _mismatch(RELEASE, VERSION, health.release[:40], health.protocol)


def _mismatch(client: str, client_version: int, shard: str, shard_version: int) -> ProtocolError:
    return ProtocolError(
        f"the client is EnvShard {client} (protocol {client_version}), and the shard is EnvShard "
        f"{shard} (protocol {shard_version}); install the shard's release beside the trainer, or "
        "restart the shards on the client's (for a set, change spec.image or deploy it again)"
    )


def client_mark(client: str) -> int:
    """Names a client in /healthz, which anyone may read, without giving its id away."""
    return int.from_bytes(hashlib.sha256(client.encode()).digest()[:6], "big")
