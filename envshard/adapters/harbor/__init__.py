"""Harbor's tasks as the rows of a dataset, and the shards as a backend of `harbor run`."""

import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from envshard.adapters.harbor import tasks
from envshard.adapters.harbor.tasks import Unsupported

__all__ = ["ShardEnvironment", "Unsupported", "rows"]


def rows(
    folder: str | os.PathLike[str], registry: str | None = None, *, skip_unsupported: bool = False
) -> list[dict[str, Any]]:
    """A row for each task in the folder. `registry` is the one that `envshard tasks build` got."""
    found, skipped, cautions = [], Counter[str](), []
    for path in tasks.find(Path(folder)):
        try:
            task = tasks.Task(path)
            options = task.options(registry)
        except Unsupported as error:
            if not skip_unsupported:
                raise
            skipped[error.need] += 1
            continue
        prompt = [{"role": "user", "content": options["instruction"]}]
        whole = {"name": task.name, "task": json.dumps(options)}
        found.append({"name": task.name, "prompt": prompt, "options": whole})
        if caution := task.caution():
            cautions.append(caution)
    if cautions:
        others = f" ({len(cautions) - 1} more tasks are alike)" if len(cautions) > 1 else ""
        warnings.warn(cautions[0] + others, stacklevel=2)
    if skipped:
        needs = ", ".join(f"{count} for {need}" for need, count in skipped.most_common())
        warnings.warn(f"left out {skipped.total()} tasks: {needs}", stacklevel=2)
    return found


def __getattr__(name: str) -> Any:
    if name != "ShardEnvironment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Late, so that `rows` works without Harbor installed.
    from envshard.adapters.harbor.environment import ShardEnvironment

    return ShardEnvironment
