"""How a shard runs its env. `local()`, the flags and `spec.env` all set these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EnvSettings:
    replayable: bool = True
    vectorized: bool = False
    concurrency: int | None = None
    snapshots: str = "never"
    reuse: bool = True

    def __post_init__(self) -> None:
        if self.snapshots not in ("never", "periodic", "step"):
            raise ValueError(f"snapshots must be never, periodic or step, not {self.snapshots!r}")
        count = self.concurrency
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"concurrency must be an integer of 1 or more, not {count!r}")
        if count is not None and self.vectorized:
            raise ValueError(
                "concurrency cannot go with vectorized: a native vector env steps all its rows in "
                "one call; drop one of them"
            )

    def variables(self) -> dict[str, str]:
        """As `envpod serve` reads them."""
        found = {
            "NO_REPLAY": not self.replayable,
            "VECTORIZED": bool(self.vectorized),
            "CONCURRENCY": self.concurrency,
            "NO_REUSE": not self.reuse,
            "SNAPSHOTS": self.snapshots,
        }
        return {f"ENVSHARD_{k}": str(value) for k, value in found.items() if value is not None}
