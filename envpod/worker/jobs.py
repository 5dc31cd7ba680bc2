"""Requests that wait for their client's turn. The replies of one turn share a message."""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from envpod.vitals import ACTIVITY, BEAT, CALLS, IDLE, SLOT, Vitals
from envpod.worker.slot import TURN_SECONDS, Row, Slot
from envshard.wire import messages as m

Send = Callable[[list[m.Item]], None]


class Requests(deque[tuple[Slot, m.SlotRequest]]):
    def take_turn(self, vitals: Vitals, send: Send) -> bool:
        """Returns whether all is done."""
        replies: list[m.Item] = []
        began = now = vitals[BEAT]
        while self and now < began + TURN_SECONDS:
            slot, request = self.popleft()
            if slot.closed:
                continue
            if replies and (slot.slow or request.announce):  # They must not wait for this call.
                self.appendleft((slot, request))
                break
            if request.announce:  # If the shard dies now, the client knows whose call it was.
                send([m.Running(request.slot, request.seq)])
            vitals[SLOT] = request.slot
            slot.reply = reply = slot.run(request)
            replies.append(reply)
            before, now = now, monotonic()
            vitals[BEAT], slot.slow = now, now - before > TURN_SECONDS
            if request.announce:
                break
        vitals[ACTIVITY] = IDLE
        send(replies)
        vitals[CALLS] += len(replies)
        return not self


class JointSteps:
    """The same for a `steps` item, with no request or result made for each slot."""

    def __init__(self, steps: m.Steps, slots: list[Slot]) -> None:
        self._steps, self._slots, self._done = steps, slots, 0

    def take_turn(self, vitals: Vitals, send: Send) -> bool:
        """Returns whether all is done."""
        steps, slots, first = self._steps, self._slots, self._done
        actions, then_reset, now = steps.actions, steps.then_reset, vitals[BEAT]
        deadline, at = now + TURN_SECONDS, first
        rows: list[Row] = []
        replies: list[m.Item] = []
        for slot in slots[first:]:
            if now > deadline or (slot.slow and rows):
                break
            if slot.closed:
                at += 1
                break
            vitals[SLOT] = slot.number
            slot.reply = reply = slot.advance(actions[at], then_reset)
            at += 1
            before, now = now, monotonic()
            vitals[BEAT], slot.slow = now, now - before > TURN_SECONDS
            if not isinstance(reply, tuple):
                replies.append(reply)
                break
            rows.append(reply)
        vitals[ACTIVITY], self._done = IDLE, at
        if rows:
            end = first + len(rows)
            columns: Any = zip(*rows)  # noqa: B905 (a keyword doubles its time)
            replies.insert(0, m.Results(steps.slots[first:end], steps.seqs[first:end], *columns))
        send(replies)
        vitals[CALLS] += at - first
        return at == len(slots)
