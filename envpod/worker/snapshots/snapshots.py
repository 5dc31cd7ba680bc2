"""Decides what a copy of an instance carries, and when there can be no exact one.

Recoveries, moves, forks, groups and checkpoints all get their snapshots here. A snapshot is signed,
and the signature is checked before anything is unpickled.
"""

import hmac
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import msgspec

from envpod.settings import Settings
from envpod.worker.envs.libraries.base import Env
from envpod.worker.patches import owned_resources
from envpod.worker.snapshots import pickling
from envshard.errors import SandboxError
from envshard.formats import blobs, values
from envshard.formats.checkpoints import as_stored
from envshard.formats.descriptions import Code
from envshard.protocol import messages as m
from envshard.sandbox import Sandbox, box

MAX_BYTES = 32 * 2**20

_COMPRESSED_FROM = 2**16
_SIGNATURE_BYTES = 32
_encode = msgspec.msgpack.Encoder().encode
_PYTHON = "{}.{}".format(*sys.version_info)

FindGap = Callable[[list[Any]], str | None]
"""Takes the objects that say how they are pickled, and names some state that they leave out."""


class SnapshotError(Exception):
    """An env cannot be saved, or a snapshot cannot be loaded."""

    setting = "snapshots"


class Incomplete(SnapshotError):
    """A snapshot was seen to lack some of the env's state."""

    def __init__(self, gap: str) -> None:
        super().__init__(f'{gap}; if a copy needs none of that, set snapshots="step" or "periodic"')


class Unshareable(SnapshotError):
    """The instance owns something that a copy would share with it, or would lack."""

    @classmethod
    def owning(cls, thing: str, offers_replay: bool) -> "Unshareable":
        way_out = "say how to save it and make it again, in __getstate__ and __setstate__"
        if offers_replay:
            way_out += ', or use snapshots="auto", with which a replay makes each copy its own'
        return cls(f"it owns {thing}, which is not in its pickle; {way_out}")


class Progress(msgspec.Struct, array_like=True):
    """What a slot holds beside its env. Checkpoints store it, so fields may only be added."""

    streams: bytes
    checksum: int
    count: int
    _unused: bool = False
    # The episode's length, its return, and whether the metrics have counted it.
    tally: tuple[int, float, bool] = 0, 0.0, False
    modules: dict[str, bytes] = {}  # The slot's states of the generators of the env's modules.


class _Snapshot(msgspec.Struct, array_like=True):
    """Checkpoints store it, so fields may only be added."""

    code: str | None
    holds_code: bool  # Whether the pickle holds some of the env's own code.
    is_compressed: bool
    pickled: bytes
    state: Progress
    fingerprint: str | None = None
    python: str | None = None  # Set if the pickle holds any bytecode.
    folders: list[str] = []  # The folders that pass to the copy of an env that is not replayable.
    sandboxes: list[tuple[box.Spec, bytes]] = []  # Each with the digest of its root blob.
    blobs: list[bytes] = []  # Only in the checkpoints of a 0.3.0 client on a 0.4.0 shard.


class Blobs:
    """The blobs of one slot's sandboxes, between its env and its client."""

    def __init__(self, arriving: Iterable[bytes] = ()) -> None:
        self.known: set[bytes] = set()  # The digests of the blobs that the client holds.
        self.arriving: dict[bytes, bytes] = {}  # For the snapshot that is about to be loaded.
        self.receive(arriving)

    def receive(self, arriving: Iterable[bytes]) -> None:
        self.arriving |= {blobs.digest_of(each): each for each in arriving}


class Snapshots:
    def __init__(self, settings: Settings, code: Code) -> None:
        self._is_auto = settings.snapshots == "auto"
        self.cost = 0.0  # The seconds that a snapshot takes. A single slow one may be chance.
        self._costs = deque([0.0], 3)
        self._signer = lru_cache(maxsize=8)(self._new_signer)
        # The attribute that caused each error, which takes long to find.
        self._culprits: dict[str, str] = {}
        self._key, self._env = settings.snapshot_key.encode(), settings.env
        self._kwargs, self._code = values.encode_sorted(settings.kwargs), code
        self._stored_kwargs = values.encode_sorted(as_stored(settings.kwargs))
        self._hands_over, self._is_isolated = settings.hands_over, settings.is_isolated

    def note_cost(self, seconds: float) -> None:
        self._costs.append(seconds)
        self.cost = seconds if seconds > 1 else min(self._costs)

    def take(
        self,
        env: Env,
        kwargs: bytes,
        state: Progress,
        held: Blobs,
        links: pickling.Links | None = None,
        find_gap: FindGap | None = None,
    ) -> m.Snapshot:
        """`kwargs` are the client's."""
        try:
            made = pickling.dumps(env, self._hands_over, links)
        except Exception as error:
            path = self._culprit(str(error), lambda: pickling.find_unpicklable(env))
            raise SnapshotError(
                f"{path} cannot be pickled ({error}); leave it out in __getstate__"
            ) from error
        if find_gap and (name := made.gap or (made.hooked and find_gap(made.hooked))):
            raise Incomplete(f"its pickle leaves out {name}, which may have changed")
        folders = self._check_resources(env, made) if owned_resources.has_any() else []
        is_large = len(made.data) >= _COMPRESSED_FROM
        pickled = self._compress(env, made.data) if is_large else made.data
        python, (package, whole) = _PYTHON if made.holds_code else None, self._code
        snapshot = _Snapshot(
            package, made.holds_own_code, is_large, pickled, state, whole, python, folders
        )
        taken = m.Snapshot(b"", state.count, is_doubtful=self._is_auto and made.is_doubtful)
        if made.sandboxes or held.known:
            snapshot.sandboxes, taken.blobs = _save_sandboxes(made.sandboxes, held)
            taken.roots = [root for _, root in snapshot.sandboxes if root]
        body = _encode(snapshot)
        taken.data = self._sign(body, kwargs, "snapshot") + body
        return taken

    def sign_note(self, body: bytes, kwargs: bytes) -> bytes:
        return self._sign(body, kwargs, "note") + body

    def read_note(self, data: bytes, kwargs: bytes) -> tuple[bytes, bool]:
        """Returns the note's body, and whether it is signed with this shard's key."""
        return self._verify(data, kwargs, "note")

    def _compress(self, env: Env, pickled: bytes) -> bytes:
        if len(compressed := zlib.compress(pickled, 1)) > MAX_BYTES:
            path = self._culprit("size", lambda: pickling.find_largest(env, len(pickled)))
            raise SnapshotError(
                f"it takes {len(compressed) / 2**20:.0f} MiB, over the limit of 32, and most of "
                f"that is {path}; leave it out in __getstate__"
            )
        return compressed

    def _culprit(self, error: str, find: Callable[[], str]) -> str:
        if (kind := error[:40]) not in self._culprits:
            self._culprits[kind] = find()
        return self._culprits[kind]

    def load(self, data: bytes, kwargs: bytes, held: Blobs) -> tuple[list[Any], Progress]:
        """The list has the env, and then perhaps the links to its first state."""
        body, is_signed = self._verify(data, kwargs, "snapshot")
        if not is_signed:
            raise SnapshotError(
                "the snapshot does not have this shard's signature: it was altered, is of another "
                "env or kwargs, or was signed with another key (ENVSHARD_SNAPSHOT_KEY, or a "
                "set's snapshotKeySecret)"
            )
        snapshot = msgspec.msgpack.decode(body, type=_Snapshot)
        self._check_code(snapshot)
        for folder in snapshot.folders:
            if not os.path.isdir(folder):
                raise Unshareable.owning(f"the temporary folder {folder} on another shard", False)
            owned_resources.of_running_instance().add_folder(folder)
        pickled = zlib.decompress(snapshot.pickled) if snapshot.is_compressed else snapshot.pickled
        return pickling.loads(pickled, _restore_sandboxes(snapshot, held)), snapshot.state

    def _check_resources(self, env: Env, made: pickling.Pickled) -> list[str]:
        """Returns the folders that go with the env. An env that says how it pickles is trusted."""
        own = owned_resources.of_running_instance()
        offers_replay = not (self._hands_over or self._is_auto)
        if (children := own.children()) and not made.hooked:
            raise Unshareable.owning(f"the running process {children[0]}", offers_replay)
        if (folders := own.folders(made.data)) and made.hooked:
            folders = own.folders(pickling.dumps_unhooked(env))
        # An isolated instance's folders go with its process.
        if folders and (self._is_isolated or not self._hands_over):
            raise Unshareable.owning(f"the temporary folder {folders[0]}", offers_replay)
        return folders

    def _check_code(self, snapshot: _Snapshot) -> None:
        theirs = Code(snapshot.code, snapshot.fingerprint)
        if snapshot.holds_code and not theirs.matches(self._code):
            old, new = theirs.names_beside(self._code)
        elif snapshot.python not in (None, _PYTHON):
            old, new = f"for Python {snapshot.python}", f"Python {_PYTHON}"
        else:
            return
        raise SnapshotError(
            f"the snapshot holds a lambda or a local class of the code {old}, and this shard has "
            f"{new}; define those at the top of a module"
        )

    def _verify(self, data: bytes, kwargs: bytes, what: str) -> tuple[bytes, bool]:
        signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        tried = {self._kwargs, self._stored_kwargs}
        signed = (self._sign(body, kwargs, what, own) for own in tried)
        return body, any(hmac.compare_digest(signature, each) for each in signed)

    def _sign(self, body: bytes, kwargs: bytes, what: str, own: bytes | None = None) -> bytes:
        signer = self._signer(what, own or self._kwargs, kwargs).copy()
        signer.update(body)
        return signer.digest()

    def _new_signer(self, what: str, own: bytes, kwargs: bytes) -> hmac.HMAC:
        subject = _encode([f"envshard {what} 1", self._env, own, kwargs])
        return hmac.new(self._key, subject, "sha256")


def _save_sandboxes(
    sandboxes: list[Sandbox], held: Blobs
) -> tuple[list[tuple[box.Spec, bytes]], list[bytes]]:
    """Returns each sandbox's spec and root, and the blobs that the client lacks."""
    described, digests, fresh = [], set[bytes](), dict[bytes, bytes]()
    for sandbox in sandboxes:
        room = blobs.MAX_FRESH_BYTES - sum(map(len, fresh.values()))
        try:
            spec, saved = box.save(sandbox, held.known, room)
        except SandboxError as error:
            raise Unshareable(str(error)) from None
        described.append((spec, saved.root))
        digests |= saved.digests
        fresh |= saved.fresh
    held.known = digests
    return described, [*fresh.values()]


def _restore_sandboxes(snapshot: _Snapshot, held: Blobs) -> list[Sandbox]:
    """Blobs are found by their hashes, so the signature of the roots covers them all."""
    held.receive(snapshot.blobs)
    stored, held.arriving = held.arriving, {}
    held.known = set() if snapshot.blobs else set(stored)
    try:
        return [box.restore(spec, root, stored) for spec, root in snapshot.sandboxes]
    except KeyError:
        raise SnapshotError("the snapshot lacks some of its sandbox's files") from None
    except SandboxError as error:
        raise SnapshotError(str(error)) from None
