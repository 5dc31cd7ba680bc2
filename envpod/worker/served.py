"""What a shard serves, as its first instance shows it."""

from typing import Any

from envpod.settings import Settings
from envpod.worker import envs
from envpod.worker.hosts.host import Host
from envpod.worker.instance import Instance
from envpod.worker.native import Share
from envpod.worker.snapshots import Snapshots, State
from envshard.wire import RELEASE, VERSION, values
from envshard.wire import messages as m


class Served:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._spaces = settings, b""
        self.native_mode: Any = None
        self.can_reuse = settings.reuse
        self.snapshots: Snapshots | None = None
        if settings.snapshots != "never":
            kwargs = values.encode_sorted(settings.kwargs)
            self.snapshots = Snapshots(settings.snapshot_key, settings.env, kwargs, settings.code)

    async def learn_from(self, first: Instance) -> None:
        """Raises if the env cannot be made, or does not fit the settings."""
        env = await first.make()
        self._spaces = envs.encode_spaces(env)
        self.native_mode = env.mode.value if isinstance(env, Share) else None
        if self.snapshots:
            snapshot = self.snapshots.take(env, first.kwargs, State(b"", 0, 0))
            if self._settings.replayable:  # Any other env must never be copied.
                self.snapshots.load(snapshot, first.kwargs)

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
        )
