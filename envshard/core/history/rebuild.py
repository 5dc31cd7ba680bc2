"""Replays a journal on a new instance, in chunks, and checks each episode as it ends."""

from collections import deque
from collections.abc import Iterator
from enum import Enum

from envshard.core.history.journal import Journal, Run, size_of
from envshard.core.history.plans import Plan, SnapshotPiece, Way, plans_for
from envshard.formats import columns
from envshard.formats.entries import Call, Reset
from envshard.protocol import messages as m

_FIRST_CHUNK = 64
_CHUNK_BYTES = 2**20
_REMEDY = {
    Way.SNAPSHOT: "the env is not deterministic, or its pickle leaves state out",
    Way.NOTE: "the env is not deterministic, or has native state that outlives a reset",
    Way.BARE: "the env is not deterministic, or has state that outlives a reset",
}


class Reason(Enum):
    FRESH = "made afresh"  # No episode is carried over, only `set_attr` and `call`.
    FORK = "forked"
    RESTORE = "restored"
    RECOVERY = "replayed"
    MOVE = "moved"

    @property
    def is_copy(self) -> bool:
        return self in (Reason.FORK, Reason.RESTORE)


class Rebuild:
    def __init__(self, reason: Reason, journal: Journal, may_restart: bool = True) -> None:
        """Without `may_restart`, a move skips plans in which lasting state would start again."""
        self.reason, self._may_restart = reason, may_restart
        self.has_held_back = False  # Whether a plan was skipped for that reason.
        self.problems: list[str] = []  # Why each earlier way has failed.
        self._plans, self._loads, self._lacks_state = plans_for(journal), True, False
        self._begin(next(self._plans))

    def try_another_way(self, problem: str) -> bool:
        """Returns False if no plan is left."""
        self.problems.append(problem)
        if self.is_loading:
            self._loads = False
        for plan in self._plans:
            is_barred = plan.way is Way.BARE and not self._may_be_bare(plan)
            if not is_barred and (self._loads or plan.way is not Way.SNAPSHOT):
                self._begin(plan)
                return True
        return False

    def _may_be_bare(self, plan: Plan) -> bool:
        if self.reason is Reason.MOVE and plan.restarts and not self._may_restart:
            self.has_held_back = True
            return False
        return self.reason is Reason.FRESH or not self._lacks_state

    def _begin(self, plan: Plan) -> None:
        self.plan, self._runs = plan, deque(plan.runs)
        self.entries = sum(run.count for run in self._runs)
        self.failed_calls: set[str] = set()
        self._chunk = _FIRST_CHUNK
        self._next: list[m.ReplayEntry] = []  # Taken from the run, and not yet replayed.
        entries = (entry for run in plan.runs for entry in run.entries)
        loads = (entry for entry in entries if isinstance(entry, SnapshotPiece))
        self.blobs = tuple(blob for load in loads for blob in load.blobs)
        self._begin_run()

    @property
    def is_loading(self) -> bool:
        """Whether the latest request was to load a snapshot."""
        return bool(self._next) and isinstance(self._next[0], m.LoadSnapshot)

    def next_request(self) -> m.Replay | None:
        """None when all has been replayed."""
        if not self._runs:
            return None
        size = sum(map(_size, self._next))
        while len(self._next) < self._chunk and size < _CHUNK_BYTES:
            if (entry := next(self._unread, None)) is None:
                break
            self._next.append(entry)
            size += _size(entry)
            if isinstance(entry, m.LoadSnapshot):  # A snapshot ends its request.
                break
        # An entry may be nearly as large as a message, and then it must travel alone.
        too_large = size > _CHUNK_BYTES and len(self._next) > 1
        entries = self._next[:-1] if too_large else self._next[:]
        # A call that may fail is sent alone, so that a failure names that call.
        doubtful = next((at for at, each in enumerate(entries) if self._may_fail(each)), None)
        if doubtful is not None:
            entries = entries[: max(doubtful, 1)]
        return m.Replay(0, 0, False, entries, self.plan.is_strict)

    def check(self, reply: m.SlotReply) -> str | None:
        """Take in the reply. Returns what went wrong, if anything."""
        has_raised = isinstance(reply, m.Failed) and reply.kind in ("raised", "attribute")
        if has_raised and isinstance(call := self._next[0], Call) and self._may_fail(call):
            self.failed_calls.add(call.name)
            reply = m.Replayed(reply.slot, reply.seq, 1, 0)
        if isinstance(reply, m.Failed) and reply.kind == "state":
            self._lacks_state = not self.plan.is_strict
            return f"in a replay, {reply.message}"
        if not isinstance(reply, m.Replayed):
            what = "its snapshot could not be loaded" if self.is_loading else "its replay failed"
            return f"{what}: {getattr(reply, 'message', reply)}"
        del self._next[: reply.count]
        self._left -= reply.count
        self._chunk = 2 * reply.count + 1  # The shard stops at the end of its turn.
        if self._left <= 0:
            run = self._runs.popleft()
            self._begin_run()
            if run.checksum is not None and run.checksum != reply.checksum:
                which = "previous" if self._runs else "current"
                return (
                    f"a replay of its {which} episode gave other results ({_REMEDY[self.plan.way]})"
                )
        return None

    def _may_fail(self, entry: m.ReplayEntry) -> bool:
        """A method that was called in an episode that is no longer kept may need that episode's
        steps, as a `mean_score` would."""
        is_method = isinstance(entry, Call) and entry.name != "set_wrapper_attr"
        return is_method and self._runs[0].is_prologue

    def _begin_run(self) -> None:
        run = self._runs[0] if self._runs else Run()
        self._unread, self._left = _one_by_one(run), run.count
        self._next = []


def _one_by_one(run: Run) -> Iterator[m.ReplayEntry]:
    for entry in run.entries:
        if isinstance(entry, SnapshotPiece):
            yield m.LoadSnapshot(entry.snapshot, [blob.read() for blob in entry.blobs])
        elif isinstance(entry, Reset | Call):
            yield entry
        else:
            yield from columns.encoded(entry)


def _size(entry: m.ReplayEntry) -> int:
    return len(entry) if isinstance(entry, bytes) else size_of(entry)
