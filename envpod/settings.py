"""A shard's settings, which its supervisor hands to each worker."""

from msgspec import field

from envshard.env_settings import EnvSettings


class Settings(EnvSettings, frozen=True):
    """The settings that users give, and what the shard knows of itself."""

    env: str
    trial_reset: bool = False
    name: str = "shard"
    # By a client's mark: how many slots the client held when the last worker ended.
    former_holders: dict[int, int] = field(default_factory=dict)
    snapshot_key: str = ""
    code: str | None = None  # The hash of the env's code, unless the worker is to find it.
    folder: str | None = None  # Isolated instances and sandboxes have their files in it.
    # The rest are from `envshard.local`. Each descriptor is inherited under its own number.
    factory_fd: int | None = None  # A file that holds the trainer's own pickle of the env.
    shared_fds: tuple[int, ...] = ()  # The descriptors that the pickle refers to.
    template_fd: int | None = None  # In place of both: a socket to a fork of the trainer.
    trial_fd: int | None = None  # A file on whose lock the shards take turns to try the env.
    cpu: int | None = None  # Which of the allowed CPUs is this shard's own.

    @property
    def is_from_a_script(self) -> bool:
        return self.factory_fd is not None or self.template_fd is not None

    @property
    def inherited_fds(self) -> list[int]:
        return [fd for fd in (self.factory_fd, self.trial_fd, *self.shared_fds) if fd is not None]
