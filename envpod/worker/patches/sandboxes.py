"""What a shard allows its envs' sandboxes."""

import logging
from pathlib import Path
from time import monotonic

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.patches import global_random, owned_resources
from envshard.fingerprint.own_code import OwnCode
from envshard.sandbox import Sandbox, site
from envshard.sandbox.runtimes import fork_server

log = logging.getLogger("envpod")


class ShardSite(site.Site):
    limits_are_ceilings = True

    def __init__(self, settings: Settings, own_code: OwnCode) -> None:
        self.images, self.hosts = settings.sandbox_images, settings.sandbox_hosts
        self.memory, self.disk = settings.sandbox_memory, settings.sandbox_disk
        self.has_image_folders, self._own_code = settings.is_from_a_script, own_code
        self.runtime = settings.sandbox_runtime
        self.replays = settings.snapshot_mode == "auto"
        self._warning: str | None = None
        if settings.folder:
            self.folder = Path(settings.folder).resolve()

    def prove(self) -> None:
        """Raises if this machine cannot make a sandbox."""
        Sandbox().close()
        if self.images and self.runtime == "native":
            fork_server.require_range("an image")

    def hidden(self) -> list[Path]:
        return self._own_code.paths()

    def adopt(self, sandbox: Sandbox) -> None:
        owned_resources.of_running_instance().sandboxes.add(sandbox)

    def extend_deadline(self) -> None:
        if (heartbeat := global_random.running().heartbeat) is not None:
            heartbeat[v.EXTENDED] = monotonic()

    def note_refusal(self, address: str) -> None:
        self._warning = warning = (
            f"a sandbox was refused the host {address[:300]!r}; if a task needs it, add "
            "it to sandbox_hosts (--sandbox-hosts, spec.sandbox.hosts)"
        )
        log.warning("%s", warning)

    def take_warning(self) -> str | None:
        warning, self._warning = self._warning, None
        return warning
