"""Describes a shard's env to clients, from the first instance that the shard makes."""

import inspect
import re
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from envpod.settings import Settings
from envpod.worker.calls.host import Host
from envpod.worker.calls.instance import Instance
from envpod.worker.envs import adapting
from envpod.worker.envs.libraries.base import Env, Plain, Unservable, resolved
from envpod.worker.envs.libraries.tools import Tools
from envpod.worker.envs.native_vectors import Share
from envpod.worker.lasting.first_state import FirstState
from envpod.worker.lasting.module_state import ModuleState, worth_watching
from envpod.worker.lasting.parts import Generator
from envpod.worker.snapshots import pickling
from envpod.worker.snapshots.snapshots import Blobs, Progress, Snapshots, Unshareable
from envshard.fingerprint.own_code import OwnCode
from envshard.formats import spaces, values
from envshard.formats.descriptions import Code, ServedEnv, SnapshotMode
from envshard.protocol import messages as m


@dataclass
class Description:
    """All that a shard learns from its first instance."""

    code: Code
    own_modules: set[str] = field(default_factory=set)
    watched: set[str] = field(default_factory=set)  # The own modules whose variables may be state.
    # The states in which the env's generators began.
    seeded: set[bytes] = field(default_factory=set)
    module: str | None = None  # The module of the env's class.
    spaces: bytes = field(default_factory=lambda: adapting.encode_spaces(None))
    about: bytes = values.EMPTY_DICT
    native_mode: Any = None
    may_overlap: bool = True


class Served:
    def __init__(
        self, settings: Settings, own_code: OwnCode | None = None, factory: Any = None
    ) -> None:
        self.settings, self._own_code, self._factory = settings, own_code, factory
        self.description, self.has_learnt = Description(Code(settings.code)), False
        self.snapshots: Snapshots | None = None
        self.modules = ModuleState(set())

    def adopt(self, description: Description) -> None:
        self.description, self.has_learnt = description, True
        # Only an isolated instance may have seen the module.
        if self._own_code and description.module:
            self._own_code.add_package(description.module)
        pickling.note_own_modules(description.own_modules)
        self.modules = ModuleState(description.watched)
        if self.settings.snapshot_mode != "never":
            self.snapshots = Snapshots(self.settings, description.code)

    async def learn_from(self, first: Instance) -> None:
        """Raises if the env cannot be made, or does not fit the settings."""
        try:
            env = await first.make(self, is_copy=True)
        except TypeError as error:
            if not self._is_for_clients_to_give(error):
                raise
            found = self._describe_code(None)
            found.about = await _about_a_class(self._factory)
            self.adopt(found)
            return
        found = self._describe_code(env)
        about = {"library": env.library, **await env.about()} if isinstance(env, Plain) else {}
        about["decides_actions"] = spaces.has_own_text_rule(adapting.spaces_of(env)[1])
        found.spaces, found.about = adapting.encode_spaces(env), values.encode_info(about)
        found.may_overlap = self.settings.is_isolated or getattr(env, "may_overlap", True)
        if not found.may_overlap and (self.settings.concurrency or 1) > 1:
            raise Unservable(
                "its SUPPORTS_CONCURRENT_SESSIONS or REQUIRES_SINGLE_THREAD_EXECUTOR says that its "
                'calls must not overlap; drop `concurrency`, or add isolation="process"'
            )
        found.native_mode = env.mode.value if isinstance(env, Share) else None
        self.adopt(found)
        if self.snapshots and self.settings.snapshots != "auto":
            # Such an env's episodes can still be played, and its groups reset.
            with suppress(Unshareable):
                snapshot = self.snapshots.take(env, first.kwargs, Progress(b"", 0, 0), Blobs())
                if self.settings.replayable:  # Any other env must never be copied.
                    self.snapshots.load(snapshot.data, first.kwargs, Blobs(snapshot.blobs))
        if self.settings.trial_reset and not about.get("takes_rows"):
            await _try_reset(env)
            self.modules.look()

    def welcome(self, incarnation: str, slots: list[int], host: Host) -> m.Welcome:
        settings, found = self.settings, self.description
        env = ServedEnv(
            settings.env,
            values.encode(settings.kwargs),
            found.spaces,
            settings.client_kwargs,
            settings.replayable,
            found.native_mode,
            host.concurrency,
            cast(SnapshotMode, settings.snapshot_mode),
            str(found.code),
            found.about,
        )
        share = settings.slots_per_client or settings.slots
        return m.Welcome(incarnation, env, slots, settings.slots, share, settings.lease)

    def _describe_code(self, env: Env | None) -> Description:
        if not (own := self._own_code):
            return self.description
        module = own.note_instance(
            env.inner if isinstance(env, Plain) else getattr(env, "vector", env)
        )
        parts = FirstState.of(env).parts.values()
        watched = worth_watching(own.modules(), (part.thing for part in parts))
        seeded = {part.first for part in parts if type(part) is Generator}
        return Description(own.code(), own.modules(), watched, seeded, module)

    def _is_for_clients_to_give(self, error: TypeError) -> bool:
        missing = re.search(
            r"missing \d+ required [-\w]+ arguments?: ((?:'\w+'[, and]*)+)", str(error)
        )
        # The arguments must be missing from a call that passes the kwargs on, and not from a call
        # in the env's own code.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_in_constructor = frame.f_code.co_name == "__init__" and "__init__()" not in str(error)
        if is_in_constructor or not frame.f_code.co_flags & inspect.CO_VARKEYWORDS:
            return False
        allowed = self.settings.client_kwargs
        names = re.findall(r"'(\w+)'", missing[1]) if missing else []
        return bool(names) and all("*" in allowed or name in allowed for name in names)


async def _about_a_class(factory: Any) -> bytes:
    """A class that needs a client's kwargs has no spaces yet, but it shows its tools."""
    with suppress(Exception):
        env = adapting.adapt(object.__new__(factory))
        if isinstance(env, Tools):
            return values.encode_info({"library": env.library, **await env.about()})
    return values.EMPTY_DICT


async def _try_reset(env: Env) -> None:
    try:
        await resolved(env.reset(seed=0))
    except Exception as error:
        fix = "if it needs options, deploy with --no-trial-reset"
        raise Unservable(f"a trial reset raised {type(error).__name__}: {error} ({fix})") from error
