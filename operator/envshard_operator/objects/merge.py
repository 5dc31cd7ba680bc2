"""How a user's `podTemplate` is laid over the generated one.

An invalid value is passed on, so that the API server refuses it and names the field.
"""

from typing import Any

# The generated lists that are merged, and the field that identifies an entry of each. Mounts go by
# path, since one volume may be mounted twice.
_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
}
_PROBE_ACTIONS = {"exec", "grpc", "httpGet", "tcpSocket"}


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Maps merge by key, and null removes a key. Lists are replaced, except those in `_KEYS`."""
    if isinstance(base, dict) and isinstance(patch, dict):
        if field.endswith("Probe") and patch.keys() & (_PROBE_ACTIONS - base.keys()):
            base = {key: value for key, value in base.items() if key not in _PROBE_ACTIONS}
        merged = base | {key: merge(base.get(key), value, key) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and field in _KEYS:
        return _merge_entries(base, patch, field)
    return patch


def _merge_entries(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    key = _KEYS[field]
    names = [entry[key] for entry in base]
    merged, is_container = list(base), field in ("containers", "initContainers")
    for entry in patch:
        if isinstance(entry, dict) and entry.get(key) in names:
            index = names.index(entry[key])
            # A variable or a volume may have only one source, so the user's entry replaces ours.
            merged[index] = merge(merged[index], entry) if is_container else entry
        else:
            merged.append(entry)
    return merged
