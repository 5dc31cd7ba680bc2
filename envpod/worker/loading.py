"""Prepares a process for running an env, and imports that env."""

import faulthandler
import os
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from envpod import logs
from envpod.settings import Settings
from envpod.worker.calls.served import Served
from envpod.worker.envs.factories import Maker
from envpod.worker.patches import (
    global_random,
    imports,
    output,
    owned_resources,
    rebinding,
    torch_random,
    trainer_variables,
)
from envpod.worker.patches.sandboxes import ShardSite
from envpod.worker.snapshots import pickling
from envpod.worker.snapshots.reducers import atari
from envshard.fingerprint.own_code import OwnCode
from envshard.formats import values
from envshard.local_shards import trainer_state
from envshard.local_shards.trainer_state import Given
from envshard.sandbox import site


def load(settings: Settings, given: Given | None = None) -> tuple[Maker, Served]:
    faulthandler.enable(2)
    logs.configure("envpod")
    output.install(settings.name)
    trainer_state.restore_variables()
    global_random.install()
    imports.install()
    imports.after_import("torch", torch_random.swaps.watch)
    if settings.snapshot_mode != "never" or settings.is_isolated:
        owned_resources.install(settings.snapshot_mode == "auto")
    # The folders of an env that is handed over to another shard must outlive this worker.
    if settings.folder and not settings.is_isolated and not settings.hands_over:
        owned_resources.keep_scratch_folders_in(settings.folder)
    if settings.snapshot_mode != "never":
        imports.after_import("ale_py", atari.remember_calls)
    if given:
        rebinding.update_imported_names()
    own_code = OwnCode(settings.code, settings.is_from_a_script, settings.template_fd is not None)
    shared: list[Any] = []
    variables: dict[str, Any] = {}
    if (fd := settings.factory_fd) is not None:
        given, shared, variables = trainer_state.adopt(os.pread(fd, os.fstat(fd).st_size, 0))
    env, kwargs, digest = given or (settings.env, settings.kwargs, None)
    if given:
        shown = {name: _as_it_travels(value) for name, value in kwargs.items()}
        settings = msgspec.structs.replace(settings, kwargs=shown)
        pickling.note_sent_classes()
    site.current = shard_site = ShardSite(settings, own_code)
    if settings.sandbox or settings.sandbox_runtime == "gvisor":
        shard_site.prove()
    maker = Maker(env, kwargs, settings.vectorized, shared)
    trainer_variables.install(variables)
    own_code.note_factory(maker.module, digest)
    return maker, Served(settings, own_code, maker.factory)


def _as_it_travels(value: Any) -> Any:
    """A kwarg as clients see it. Those of `envshard.local` may be anything, so one that cannot be
    sent shows as its type, and a large one as its hash."""
    try:
        if trainer_state.is_shared(value):  # A shared object's content keeps changing.
            raise values.CannotTravel
        encoded = values.encode_sorted(value)
    except (values.CannotTravel, RecursionError):
        return f"<{type(value).__name__}>"
    return value if len(encoded) < 2**16 else f"<{xxh3_64_hexdigest(encoded)}>"
