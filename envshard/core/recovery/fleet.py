"""The changing set of shards behind a pool: which of them may be used, and which are gone."""

import logging
import secrets
from collections.abc import Callable, Sequence
from enum import Enum, auto

from envshard.core.recovery import losses
from envshard.core.shards.link import QUIET_SECONDS, SILENT_SECONDS, Endpoint, Link, Order, Phase
from envshard.core.slots.slots import Slots
from envshard.errors import AuthError, Cause, EnvShardError, ProtocolError, Unavailable
from envshard.formats import values
from envshard.formats.descriptions import ServedEnv
from envshard.protocol import messages as m

log = logging.getLogger("envshard")

# A refused connection means that the shard is gone. If its episodes would be lost with it, allow
# for a proxy in between that is only restarting.
_REFUSED_SECONDS_UNREPLAYABLE = 3.0


class ProbeFailure(Enum):
    """Why a probe got no answer."""

    REFUSED = auto()  # Nothing listens at the shard's address.
    SILENT = auto()
    CUT_OFF = auto()  # The route to the shard is broken, but the shard may be healthy.


class Fleet:
    def __init__(self, slots: Slots, clock: Callable[[], float], name: str) -> None:
        self.links: dict[str, Link] = {}
        self.orders: list[tuple[Order, Link]] = []
        self.welcome: m.Welcome | None = None  # The first welcome, which defines the pool's env.
        self.changed = False
        self.may_grow = False  # Whether the set is autoscaled, so that waiting brings more shards.
        self.is_local = False  # Then no shard can ever be added.
        self._slots, self._clock, self._name = slots, clock, name
        self._gone: EnvShardError | None = None

    def discovered(self, endpoints: Sequence[Endpoint], gone: EnvShardError | None = None) -> None:
        """`gone` says why no other shard will ever be listed."""
        self._gone = gone
        listed = {endpoint.key: endpoint for endpoint in endpoints}
        for key, endpoint in listed.items():
            if key not in self.links:
                self.links[key] = Link(endpoint, secrets.token_hex(16), self._clock())
            self.links[key].endpoint = endpoint
        for key, link in list(self.links.items()):
            link.listed = key in listed  # An open stream is kept either way.
            if not (link.listed or link.incarnation or link.phase is not Phase.DOWN):
                del self.links[key]
        self.changed = True

    def tick(self, now: float) -> float:
        """Returns when to tick next, at the latest."""
        soonest = float("inf")
        for link in self.links.values():
            if link.is_due_a_probe(now, self._is_owed_a_reply):
                link.probing = True
                self.orders.append((Order.PROBE, link))
            elif link.phase is Phase.DOWN and not link.probing:
                soonest = min(soonest, link.probe_at)
        return soonest

    def probed(self, link: Link, health: m.Health) -> None:
        now = self._clock()
        try:
            m.check_shard(health)
        except ProtocolError as error:
            self.probe_rejected(link, ProtocolError(f"{link.name}: {error}"))
            return
        link.probe_passed()
        self.changed = True
        if link.incarnation not in (None, health.incarnation):
            death = next((d for d in health.deaths if d.incarnation == link.incarnation), None)
            if death is None:
                self._give_up(link, f"{link.name} was replaced", None, has_crashed=True)
            else:
                cause = f"the worker of {link.name} {death.cause}"
                self._give_up(link, cause, _culprit(death, link), has_crashed=True, kind=death.kind)
        if link.phase is not Phase.DOWN:
            link.probe_at = now + QUIET_SECONDS
            # A worker that is not in a long call would have answered: the stream itself is stuck.
            # If the call has only just ended, its reply may be on the way.
            was_busy, link.in_long_call = link.in_long_call, health.call_seconds >= QUIET_SECONDS
            stuck = now > link.heard_at + SILENT_SECONDS and not (was_busy or link.in_long_call)
            if stuck and self._is_owed_a_reply(link):
                self.hang_up(link, "its stream went silent")
        elif not (link.listed or link.incarnation):
            self.links.pop(link.endpoint.key, None)
        elif not health.serving:
            link.trouble = "its worker is starting"
            link.retry_later(now)
        elif link.rejection and link.expected == health.incarnation:
            link.probe_at = now + QUIET_SECONDS
        elif self.links.get(link.endpoint.key) is link:
            link.phase, link.expected, link.rejection = Phase.DIALLING, health.incarnation, None
            self.orders.append((Order.DIAL, link))

    def probe_failed(self, link: Link, trouble: str, failure: ProbeFailure) -> None:
        patience = SILENT_SECONDS
        if failure is ProbeFailure.CUT_OFF and link.listed:
            patience += link.lease  # The shard keeps our slots for the length of its lease.
        elif failure is ProbeFailure.REFUSED and link.phase is Phase.DOWN:
            patience = 0.0 if self._slots.replayable else _REFUSED_SECONDS_UNREPLAYABLE
        link.trouble, link.rejection = trouble, None
        self.changed = True
        if link.probe_failed(self._clock(), patience):
            if link.incarnation or link.phase is not Phase.DOWN:
                self._give_up(
                    link, f"{link.name} is gone ({trouble})", None, failure is ProbeFailure.REFUSED
                )
            if not link.listed:
                self.links.pop(link.endpoint.key, None)

    def probe_rejected(self, link: Link, error: EnvShardError) -> None:
        """The rejection did not come from a worker, so the next probe that passes ends it."""
        self.reject(link, error)
        link.expected = None

    def dialled(self, link: Link) -> bool:
        """Returns whether the stream is still wanted."""
        if link.phase is not Phase.DIALLING:
            return False
        instances = self._slots.instances
        kept = [
            each.slot.kept.whole(each.number)
            for each in instances.on(link)
            if each.slot.kept and each.slot.instance is each
        ]
        link.greet(self._clock(), self._name, [*kept, *instances.unanswered(link)])
        return True

    def dropped(self, link: Link, trouble: str) -> None:
        link.went_down(self._clock(), trouble)
        self.changed = True

    def hang_up(self, link: Link, trouble: str) -> None:
        self.orders.append((Order.HANG_UP, link))
        self.dropped(link, trouble)

    def reject(self, link: Link, error: EnvShardError) -> None:
        """Never use this worker again. A worker that replaces it will be tried."""
        is_news = str(error) != str(link.rejection)
        is_raised_by_connect = not self.welcome and isinstance(error, AuthError)
        if is_news and not is_raised_by_connect:
            log.warning("not using %s: %s", link.name, error)
        link.probing = False
        self._give_up(link, f"{link.name} cannot be used ({error})", 0)
        link.rejection, link.is_duplicate = error, False
        link.probe_at = self._clock() + QUIET_SECONDS

    def welcomed(self, link: Link, welcome: m.Welcome) -> None:
        if welcome.incarnation != link.expected:  # Its worker died since the probe; ask why.
            self.hang_up(link, "its worker was replaced")
            return
        twins = (each for each in self.links.values() if each.incarnation == welcome.incarnation)
        if twin := next((each for each in twins if each is not link), None):
            self.reject(link, Unavailable(f"{link.name} is the same shard as {twin.name}"))
            link.is_duplicate = True
            return
        if objection := self._objection(welcome.env):
            self.reject(link, Unavailable(f"{link.name} {objection}"))
            return
        self.welcome = self.welcome or welcome
        self._slots.replayable &= welcome.env.replayable
        resumed, self.changed = link.incarnation is not None, True
        link.welcomed(welcome)
        if resumed:
            self._slots.stats.reconnects += 1
            log.info("resumed the stream to %s", link.name)
        kept = set(welcome.slots)
        for instance in self._slots.instances.on(link):
            slot = instance.slot
            if slot.kept and slot.instance is instance and instance.number not in kept:
                slot.kept.on_taken()  # Recovering the episode here would give it two owners.
        instances = self._slots.instances.on(link)
        if expired := [
            instance
            for instance in instances
            if instance.number not in kept and not instance.opening
        ]:
            cause = f"the lease on {link.name} ran out"
            losses.on_instances_gone(self._slots, expired, cause, 0, were_closed=True)

    def hopeless(self) -> EnvShardError | None:
        """Why waiting is of no use: the set is gone, or every shard that is up was rejected."""
        links = self.links.values()
        if self._gone and all(link.draining or not link.listed for link in links):
            return None if any(link.usable for link in links) else self._gone
        if any(link.may_come_up for link in links):
            return None
        return next((k.rejection for k in links if k.rejection and not k.is_duplicate), None)

    def troubles(self) -> str:
        found = [
            f"{link.name}: {link.rejection or link.trouble or 'it has not answered yet'}"
            for link in self.links.values()
            if link.phase is not Phase.UP
        ]
        found += [f"{link.name} is draining" for link in self.links.values() if link.draining]
        return "; ".join(found[:4]) or "no other shard is listed"

    def _is_owed_a_reply(self, link: Link) -> bool:
        if link.phase is Phase.GREETING or link.closing or link.searches:
            return True
        return any(True for _ in self._slots.instances.unanswered(link))

    def _objection(self, env: ServedEnv) -> str | None:
        ours = self.welcome.env if self.welcome else env
        if env.id != ours.id:
            return f"serves the env {env.id!r}, and this pool {ours.id!r}"
        if env.kwargs != ours.kwargs:
            theirs, own = values.decode(env.kwargs), values.decode(ours.kwargs)
            if theirs != own:
                return f"makes its env with the kwargs {theirs}, and this pool's with {own}"
        if env.native_mode != ours.native_mode:
            return "differs from this pool's other shards in the setting `vectorized`"
        if env.spaces != ours.spaces:
            return f"serves {env.id!r} with other spaces than this pool's"
        return None

    def _give_up(
        self,
        link: Link,
        cause: str,
        culprit: int | None,
        has_crashed: bool = False,
        kind: Cause = "shard",
    ) -> None:
        """Without `has_crashed`, the shard may still be alive, and may close the envs later."""
        were_closed = link.draining or not has_crashed
        if link.phase is not Phase.DOWN:
            self.hang_up(link, cause)
        instances = self._slots.instances.on(link)
        if link.incarnation and (instances or not link.draining):
            self._slots.stats.recreated_workers += 1
            log.warning(
                "%s%s", cause, f"; recovering its {len(instances)} slots" if instances else ""
            )
        link.incarnation, link.load, self.changed = None, m.Load(0, 0, False), True
        self._slots.usable = [each for each in self._slots.usable if each is not link]
        losses.on_instances_gone(self._slots, instances, cause, culprit, were_closed, kind)


def _culprit(death: m.Death, link: Link) -> int | None:
    """The number of our slot that was running: 0 if it was none of ours, and None if unknown."""
    if death.client < 0:
        return None
    return death.slot if death.client == m.client_mark(link.client) else 0
