"""Which env a shard serves, and how. Recordings store it, so it only gains fields with defaults."""

from typing import Literal, NamedTuple

import msgspec

from envshard.formats import Count, values

SnapshotMode = Literal["auto", "never", "periodic", "step"]


class Code(NamedTuple):
    """A version of an env."""

    package: str | None = None  # The hash of the env's own package, which is what users are shown.
    whole: str | None = None  # The hash of all the env's code, unless `package` covers it.

    @classmethod
    def parse(cls, text: str) -> "Code":
        package, _, whole = text.partition("+")
        return cls(package or None, whole or None)

    def __str__(self) -> str:
        return (self.package or "") + (f"+{self.whole}" if self.whole else "")

    def matches(self, other: "Code") -> bool:
        """Compares with a stored version. A checkpoint of release 0.3.0 has only the `package`."""
        if self.whole and other.whole:
            return self.whole == other.whole
        return None in (self.package, other.package) or self.package == other.package

    def names_beside(self, other: "Code") -> tuple[str | None, str | None]:
        """Names for two versions: their package hashes, or in full if those are equal."""
        if self.package != other.package:
            return self.package, other.package
        return str(self), str(other)


class ServedEnv(msgspec.Struct):
    """Fields of the type `bytes` hold encoded values."""

    id: str
    kwargs: bytes
    spaces: bytes
    client_kwargs: list[str]
    replayable: bool
    native_mode: Literal["NextStep", "SameStep"] | None = None  # Set for a native vector env.
    concurrency: Count = 1
    snapshots: SnapshotMode = "never"
    code: str = ""  # The text of a `Code`.
    about: bytes = values.EMPTY_DICT  # Its library, tools and agents.
