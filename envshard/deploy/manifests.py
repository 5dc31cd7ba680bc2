"""From a package and `envshard deploy`'s flags to a set and its ConfigMaps. It does no I/O."""

import base64
import re
from dataclasses import dataclass
from typing import Any

from envshard.deploy.packing import Package
from envshard.formats import RELEASE
from envshard.kube.api import API_VERSION

Object = dict[str, Any]

MADE_BY_DEPLOY = {"app.kubernetes.io/managed-by": "envshard-deploy"}
_MAX_NAME = 52


@dataclass(frozen=True)
class DeployFlags:
    """The flags of one deploy. The `stated` fields of the spec are always written. Any other field
    keeps its value in the set unless its flag is given."""

    stated: Object
    tries_reset: bool = False
    shards: int | None = None
    max_shards: int | None = None
    image: str | None = None
    cpu: str | None = None
    memory: str | None = None
    snapshot_key_secret: str | None = None
    cpu_limit: str | None = None
    memory_limit: str | None = None
    tls: bool | None = None
    gateway: bool | None = None
    replace: bool = False


def name_for(env: str) -> str:
    """my_game:make_env gives my-game, games:Chess games-chess, and ALE/Pong-v5 ale-pong."""
    module, _, last = env.rpartition(":")
    if module and last.isidentifier():
        last = module if last.startswith("make") else f"{module}-{last}"
    words = re.findall(r"[a-z0-9]+", re.sub(r"-v\d+$", "", last.lower()))
    return "-".join(words).lstrip("0123456789-")[:_MAX_NAME].rstrip("-") or "env"


def check_name(flag: str, name: str, longest: int = _MAX_NAME, first: str = "a-z") -> str:
    if len(name) > longest or not re.fullmatch(f"(?=[{first}])[-a-z0-9]*[a-z0-9]", name):
        raise ValueError(f'{flag} {name!r} must be of a-z, 0-9 and "-", and at most {longest} long')
    return name


def check_amounts(cpu: str | None, memory: str | None, suffix: str = "") -> None:
    """Kubernetes would read `--memory 512` as that many bytes."""
    if cpu is not None and not re.fullmatch(r"\d+m|\d*\.?\d+", cpu):
        raise ValueError(f"--cpu{suffix} {cpu} is no number of cores, such as 1, 0.5 or 500m")
    if memory is not None and not re.fullmatch(r"\d*\.?\d+[MGT]i?", memory):
        raise ValueError(f"--memory{suffix} {memory} is no size with a unit, such as 512Mi or 2Gi")


def shard_set(namespace: str | None, name: str, spec: Object) -> Object:
    metadata = _without_nones({"name": name, "namespace": namespace, "labels": MADE_BY_DEPLOY})
    return {"apiVersion": API_VERSION, "kind": "EnvShardSet", "metadata": metadata, "spec": spec}


def spec(name: str, package: Package, flags: DeployFlags, former: Object) -> Object:
    code: Object = {"digest": package.digest, "configMaps": _part_names(name, package)}
    # With the release in the spec, a deploy from a later release is an edit, at which the operator
    # gives the set its new image.
    code["release"] = RELEASE
    if package.requirements:
        code["requirements"] = package.requirements
    if flags.tries_reset:
        code["trialReset"] = True
    given = {"image": flags.image, "snapshotKeySecret": flags.snapshot_key_secret}
    fields = former | flags.stated | _size(flags, former) | _without_nones(given) | {"code": code}
    amounts = {
        "requests": (flags.cpu, flags.memory),
        "limits": (flags.cpu_limit, flags.memory_limit),
    }
    for kind, (cpu, memory) in amounts.items():
        if asked := _without_nones({"cpu": cpu, "memory": memory}):
            resources = fields.get("resources", {})
            fields["resources"] = resources | {kind: resources.get(kind, {}) | asked}
    if flags.tls is not None:
        fields["tls"] = (
            former.get("tls", {}) | {"enabled": True} if flags.tls else {"enabled": False}
        )
    if flags.gateway is not None:
        fields["gateway"] = former.get("gateway", {}) | {"enabled": flags.gateway}
    return _without_nones(fields | {"env": _without_nones(fields["env"])})


def config_maps(owner: Object, package: Package) -> list[Object]:
    name = owner["metadata"]["name"]
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {"name": name, "uid": owner["metadata"]["uid"]}
    metadata = {"labels": {"envshard.dev/code-of": name}, "ownerReferences": [reference]}
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": metadata | {"name": part_name},
            "immutable": True,
            "binaryData": {"part": base64.b64encode(part).decode()},
        }
        for part_name, part in zip(_part_names(name, package), package.parts, strict=True)
    ]


def _size(flags: DeployFlags, former: Object) -> Object:
    if flags.max_shards is not None:
        bounds = {"maxShards": flags.max_shards} | _without_nones({"minShards": flags.shards})
        return {"shards": None, "autoscale": former.get("autoscale", {}) | bounds}
    if flags.shards is not None or not (former.get("shards") or "autoscale" in former):
        return {"shards": flags.shards or 1, "autoscale": None}
    return {}


def _part_names(name: str, package: Package) -> list[str]:
    return [f"{name}-code-{package.digest[:12]}-{index}" for index in range(len(package.parts))]


def _without_nones(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value is not None}
