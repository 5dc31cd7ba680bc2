"""Describes a shard's env to clients, from the first instance that the shard makes."""

import re
from typing import Any

from envpod.settings import Settings
from envpod.worker import envs
from envpod.worker.host import Host
from envpod.worker.instance import Instance
from envpod.worker.libraries.base import Env, Plain, Unservable, resolved
from envpod.worker.native import Share
from envpod.worker.snapshots import Snapshots, State
from envshard.wire import RELEASE, VERSION, spaces, values
from envshard.wire import messages as m


class Served:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._spaces, self._about = envs.encode_spaces(None), values.EMPTY_DICT
        self.native_mode: Any = None
        self.may_overlap = True
        self.snapshots: Snapshots | None = None
        if settings.snapshots != "never":
            kwargs = values.encode_sorted(settings.kwargs)
            self.snapshots = Snapshots(settings.snapshot_key, settings.env, kwargs, settings.code)

    async def learn_from(self, first: Instance) -> None:
        """Raises if the env cannot be made, or does not fit the settings."""
        try:
            env = await first.make()
        except TypeError as error:
            if self._is_for_clients_to_give(error):
                return  # The env needs a client's kwargs, so it cannot be described yet.
            raise
        about = {"library": env.library, **await env.about()} if isinstance(env, Plain) else {}
        about["spaces"] = envs.describe_spaces(env)
        about["decides_actions"] = spaces.has_own_text_rule(envs.spaces_of(env)[1])
        self._spaces, self._about = envs.encode_spaces(env), values.encode_info(about)
        self.may_overlap = getattr(env, "may_overlap", True)
        if not self.may_overlap and (self._settings.concurrency or 1) > 1:
            raise Unservable(
                "its SUPPORTS_CONCURRENT_SESSIONS or REQUIRES_SINGLE_THREAD_EXECUTOR says that its "
                "calls must not overlap; drop `concurrency`"
            )
        self.native_mode = env.mode.value if isinstance(env, Share) else None
        if self.snapshots:
            snapshot = self.snapshots.take(env, first.kwargs, State(b"", 0, 0))
            if self._settings.replayable:  # Any other env must never be copied.
                self.snapshots.load(snapshot, first.kwargs)
        if self._settings.trial_reset and not about.get("takes_rows"):
            await _try_reset(env)

    def welcome(self, incarnation: str, slots: list[int], host: Host) -> m.Welcome:
        settings = self._settings
        return m.Welcome(
            VERSION,
            incarnation,
            settings.env,
            values.encode(settings.kwargs),
            self._spaces,
            settings.client_kwargs,
            settings.slots,
            settings.replayable,
            slots,
            m.FEATURES,
            RELEASE,
            self.native_mode,
            host.concurrency,
            settings.snapshots,
            settings.code,
            self._about,
            settings.lease,
            settings.slots_per_client,
        )

    def _is_for_clients_to_give(self, error: TypeError) -> bool:
        missing = re.search(
            r"missing \d+ required [-\w]+ arguments?: ((?:'\w+'[, and]*)+)", str(error)
        )
        allowed = self._settings.client_kwargs
        names = re.findall(r"'(\w+)'", missing[1]) if missing else []
        return bool(names) and all("*" in allowed or name in allowed for name in names)


async def _try_reset(env: Env) -> None:
    try:
        await resolved(env.reset(seed=0))
    except Exception as error:
        fix = "if it needs options, deploy with --no-trial-reset"
        raise Unservable(f"a trial reset raised {type(error).__name__}: {error} ({fix})") from error
