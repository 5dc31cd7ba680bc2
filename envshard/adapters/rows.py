"""What both libraries want in place of Gymnasium's merged infos: one dict for each env."""

from collections.abc import Sequence
from typing import Any

from envshard import RemoteVectorEnv


def keep_infos_apart(envs: RemoteVectorEnv) -> RemoteVectorEnv:
    """Merging and splitting again would change types, and fail on arrays that differ in shape."""

    def by_row(infos: Sequence[tuple[int, dict[str, Any]]], count: int) -> dict[str, Any]:
        rows: list[dict[str, Any]] = [{} for _ in range(count)]
        for row, info in infos:
            rows[row].update(info)
        return {"rows": rows}

    envs._merge_infos = by_row
    return envs


def info_rows(info: dict[str, Any], count: int) -> list[dict[str, Any]]:
    return info.get("rows") or [{} for _ in range(count)]
