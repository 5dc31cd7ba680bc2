"""A recording's file. This is a stored format: every later release must open it.

docs/internals.md specifies it. Tables may gain columns, and structs may gain fields with defaults.
"""

from functools import lru_cache
from typing import Annotated, Any, Literal

import lz4.frame
import msgspec
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from envshard.errors import Cause
from envshard.formats import RELEASE, episode_id, values
from envshard.formats.columns import Column, Packed
from envshard.formats.descriptions import Code, ServedEnv
from envshard.formats.entries import Actions, Call, Entry, Reset

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"EnvS")
SUFFIX = ".sqlite"
_ENV_IN_FORMAT_1 = (
    "_ _ _ id kwargs spaces client_kwargs _ replayable _ _ _ native_mode concurrency snapshots "
    "code about _ _ fingerprint"
)

_LONGEST_NAME = 120
_COMPRESSED_FROM = 2**12
_LZ4_FRAME = b"\x04\x22\x4d\x18"  # No MessagePack array begins so.


class Records(Packed):
    """Packed records. Large records are each an LZ4 block in `rows`, and `data` is then empty."""

    rows: list[bytes] = msgspec.field(default_factory=list)


Part = Packed | list[bytes]
"""The values of consecutive rows."""

Ending = Literal["terminated", "truncated", "lost", "error", "abandoned"]
ENDINGS: tuple[Ending | None, ...] = None, "terminated", "truncated", "lost", "error", "abandoned"
RUNNING, TERMINATED, TRUNCATED, LOST, ERROR, ABANDONED = range(len(ENDINGS))

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE recording (header BLOB, written REAL, is_closed INTEGER);
CREATE TABLE episodes (
    key INTEGER UNIQUE, ending INTEGER, started REAL, seconds REAL, length INTEGER,
    total_reward REAL, shard TEXT, code TEXT, family INTEGER, has_steps INTEGER, details TEXT
);
CREATE INDEX by_family ON episodes (family) WHERE family;
CREATE TABLE steps (key INTEGER, part INTEGER, data BLOB, PRIMARY KEY (key, part));
CREATE TABLE shared (digest INTEGER PRIMARY KEY, data BLOB);
"""


class Header(msgspec.Struct):
    pool: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,32}\Z")]  # Exports name files after it.
    client: str
    started: float
    env: ServedEnv
    release: str = RELEASE


class Details(msgspec.Struct, omit_defaults=True, gc=False):
    """Fields that few episodes have, as JSON. `options` and `kwargs` are keys of table `shared`."""

    seed: int | None = None
    options: int | None = None
    kwargs: int | None = None
    first_step: int | None = 0  # None if it is not known.
    parent: int | None = None
    cause: Cause | None = None
    error: str | None = None
    traceback: str | None = None
    was_stopped: bool = False  # Abandoned by its trainer, which scores it as far as it went.


class Start(Entry):
    """The first entry. Both lists are as in a checkpoint, but the options are in `Details`."""

    prologue: list[Reset | Call] | None  # None if the slot has had too many calls.
    # The entries before the first step. Empty if any is unknown.
    lead: list[Reset | Call | Actions]
    checksum: int | None
    observation: bytes  # Empty if it is not known, as is the info.
    info: bytes


class Steps(Entry):
    actions: Column
    scores: bytes
    checksums: bytes
    # In format 1, an int counts values that were left out.
    observations: list[Records | list[bytes] | int]
    infos: list[Records | list[bytes] | int]
    odd_scores: dict[int, bytes]


class Called(Entry):
    call: Call
    value: bytes
    error: str | None
    printed: str = ""  # The error's traceback, or the output of the tests that gave a reward.


class FailedOrder(Entry, tag="failed"):
    """An action or a call that gave no result."""

    order: bytes | Call
    error: str


EpisodeEntry = Start | Steps | Called | FailedOrder

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[EpisodeEntry]).decode


def decode_header(data: bytes, version: int) -> Header:
    fields = msgspec.msgpack.decode(data)
    if version == 1:  # Format 1 has the env in an array, among unused fields.
        env = dict(zip(_ENV_IN_FORMAT_1.split(), fields["welcome"], strict=False))
        env["code"] = str(Code(env["code"], env["fingerprint"]))
        if exact := values.decode(env["about"]).get("spaces"):
            env["spaces"] = values.encode(exact)
        fields["env"] = env
    return msgspec.convert(fields, Header)


def key_of(slot_number: int, begun: int) -> int:
    return slot_number << 32 | begun


def digest_of(shared: bytes) -> int:
    """A key of 53 bits, which any reader of JSON holds exactly."""
    return xxh3_64_intdigest(shared) >> 11


def id_of(pool: str, key: int) -> str:
    return episode_id(f"{pool}-{key >> 32}", key & 2**32 - 1)


@lru_cache(maxsize=16)
def _tools_in(about: bytes) -> dict[str, list[str]]:
    found = values.decode(about)
    tools = [each["function"] for each in found["tools"]] if found.get("library") == "tools" else []
    return {each["name"]: [*each["parameters"]["properties"]] for each in tools}


def tools_of(env: ServedEnv) -> dict[str, list[str]]:
    """The methods of a tool class, whose calls count as steps, each with its parameters."""
    return _tools_in(env.about)


def encode_entries(entries: list[EpisodeEntry]) -> bytes:
    """With a checksum, since SQLite has none."""
    if len(data := _encode(entries)) >= _COMPRESSED_FROM:
        data = lz4.frame.compress(data)
    return xxh3_64_digest(data) + data


def decode_entries(data: bytes) -> list[EpisodeEntry]:
    if xxh3_64_digest(data[8:]) != data[:8]:
        raise ValueError("the checksum of an episode's steps does not match")
    return _decode(lz4.frame.decompress(data[8:]) if data[8:12] == _LZ4_FRAME else data[8:])


def has_score(ending: int, details: Details) -> bool:
    return ending in (TERMINATED, TRUNCATED) or details.was_stopped


def task_of(options: Any) -> str | None:
    """A name for the task of a reset's options, which a dataset's row may nest under `options`."""
    if not (options and isinstance(options, dict)):
        return None
    for each in (options, options.get("options")):
        for name in map(each.get, ("name", "task_id", "task")) if isinstance(each, dict) else ():
            text = str(name) if isinstance(name, str | int | np.integer) else ""
            if text.strip() and len(text) <= _LONGEST_NAME and text.isprintable():
                return text
    return xxh3_64_digest(values.encode_sorted(options)).hex()[:12]
