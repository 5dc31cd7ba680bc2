"""A pool's recording thread. It writes the owners' buffers, off the path of a step."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from envshard.core.pool import Core
from envshard.core.steps.capture import Capture, CaptureBuffer
from envshard.env_settings import count_bytes
from envshard.formats import recordings as stored
from envshard.recording.settings import Record
from envshard.recording.write.batch import Batch
from envshard.recording.write.open_episodes import OpenEpisodes
from envshard.recording.write.shares import Shares
from envshard.recording.write.tracks import Tracks
from envshard.recording.write.writer import Writer

log = logging.getLogger("envshard")

_BATCH_SECONDS = 0.4
_IDLE_SECONDS = 2  # An idle recorder writes this often, to show readers that it is alive.
_MAX_BATCH_BYTES = 2**30


class _Full(Exception):
    pass


class Recorder:
    def __init__(self, record: Record, core: Core, client: str) -> None:
        self._record, self._folder, self._core = record, Path(record.folder), core
        self._client, self._started, self._written = client, time.time(), 0.0
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._captures: dict[Capture, None] = {}  # An ordered set of the captures in use.
        self._readers: dict[Capture, Tracks | Shares] = {}
        self._episodes = OpenEpisodes(record.every)
        self._writer: Writer | None = None  # The file is made with the first episode.
        core.new_capture = lambda is_native: Capture(self._lock, self._captures, is_native)
        self._thread = threading.Thread(target=self._run, name="envshard-record", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Returns once all is written."""
        self._closing.set()
        if threading.current_thread() is not self._thread:  # A finalizer may run on any thread.
            self._thread.join()

    def _run(self) -> None:
        try:
            due, is_last = time.monotonic(), False
            while not is_last:
                due = max(due + _BATCH_SECONDS, time.monotonic())
                is_last = self._closing.wait(due - time.monotonic())
                self._write_batch(is_last)
        except Exception as error:  # Whatever goes wrong here, training must go on.
            self._core.slots.warn(f"the recording in {self._folder} has stopped: {error}")
            log.debug("where the recording stopped", exc_info=True)
            self._discard_the_rest()
        finally:
            if self._writer:
                self._writer.close()

    def _write_batch(self, is_last: bool) -> None:
        with self._lock:
            buffers = {capture: buffer for capture in self._captures if (buffer := _swap(capture))}
        size = sum(r.rounds.size + r.observations.size + r.infos.size for r in buffers.values())
        if size > _MAX_BATCH_BYTES:
            raise _Full("results come faster than they can be written; raise `every`")
        for capture, buffer in buffers.items():
            self._reader_of(capture).read(Batch(buffer))
        now = time.time()
        for capture, reader in [*self._readers.items()]:
            if is_last:
                reader.close(now)
            with self._lock:
                if not (reader.tracks or (capture.buffer and capture.buffer.notes)):
                    del self._readers[capture], self._captures[capture]
        episodes, shared = self._episodes.hand_over()
        if episodes or (self._writer and (is_last or now > self._written + _IDLE_SECONDS)):
            self._check_room()
            self._writer = self._writer or self._new_writer()
            self._writer.write(episodes, shared, now, is_last)
            self._written = now

    def _reader_of(self, capture: Capture) -> Tracks | Shares:
        if capture in self._readers:
            return self._readers[capture]
        if capture.is_native:
            self._readers[capture] = Shares(
                self._episodes, self._core.env.native_mode == "NextStep"
            )
        else:
            self._readers[capture] = Tracks(self._episodes, set(stored.tools_of(self._core.env)))
        return self._readers[capture]

    def _new_writer(self) -> Writer:
        return Writer(
            self._folder, stored.Header(self._core.id, self._client, self._started, self._core.env)
        )

    def _check_room(self) -> None:
        size = 0
        for path in self._folder.glob(f"*{stored.SUFFIX}"):
            with suppress(FileNotFoundError):
                size += path.stat().st_size
        if size >= count_bytes("max_size", self._record.max_size):
            raise _Full(f"it has reached its max_size of {self._record.max_size}")

    def _discard_the_rest(self) -> None:
        self._readers.clear()
        while not self._closing.is_set():
            with self._lock:
                while self._captures:
                    self._captures.popitem()[0].buffer = None
            self._closing.wait(_BATCH_SECONDS)


def _swap(capture: Capture) -> CaptureBuffer | None:
    if (buffer := capture.buffer) and (buffer.notes or buffer.rounds.position):
        capture.buffer = CaptureBuffer()
        return buffer
    return None
