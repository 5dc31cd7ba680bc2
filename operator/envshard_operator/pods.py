"""From a set's spec to the pod templates of its shards and its gateway.

The API server has filled in the CRD's defaults. Any change to what this module returns restarts
the pods of every set when the operator is upgraded.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from envshard_operator import names
from envshard_operator.merge import merge
from envshard_operator.names import Object

PORT = 8000
_USER = 10001
_HOME = "/home/envshard"
_EXIT_SECONDS = 10
_SNAPSHOT_MODES = {"Periodic": "periodic", "EveryStep": "step"}
# A library sizes its thread pool by the node's cores, whatever the pod's share of them is.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Defaults:
    """What the operator was installed with."""

    image: str
    pull_secrets: tuple[str, ...] = ()


def shard_template(
    shard_set: Object, secret: Object | None, defaults: Defaults, key: Object | None = None
) -> Object:
    """`secret` holds the token, and `key` what snapshots are signed with."""
    spec, env = shard_set["spec"], shard_set["spec"]["env"]
    selector = {names.SET_LABEL: shard_set["metadata"]["name"]}
    variables = _variables(
        ENVSHARD_ENV=env["id"],
        ENVSHARD_KWARGS=json.dumps(env["kwargs"], sort_keys=True),
        ENVSHARD_CLIENT_KWARGS=",".join(env["clientKwargs"]),
        ENVSHARD_SLOTS=spec["slotsPerShard"],
        ENVSHARD_START_TIMEOUT=spec["startTimeoutSeconds"],
        ENVSHARD_STEP_TIMEOUT=spec["stepTimeoutSeconds"],
        ENVSHARD_LEASE=spec["leaseSeconds"],
        ENVSHARD_DRAIN=spec["drainSeconds"],
        ENVSHARD_NO_REPLAY=not env["replayable"],
        ENVSHARD_TERMINATION_LOG="/dev/termination-log",
    )
    annotations = {}
    if key is not None:
        source = {"secretKeyRef": {"name": key["metadata"]["name"], "key": "key"}}
        variables.append({"name": "ENVSHARD_SNAPSHOT_KEY", "valueFrom": source})
        # All shards must have the same key, so another one rolls them.
        salted = [key["metadata"]["uid"], key["data"]["key"]]
        annotations[f"{names.GROUP}/snapshot-key"] = _digest(salted)
    pod_name = {"name": "ENVSHARD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    container = {
        "name": "envpod",
        "command": ["envpod", "serve", *_later_settings(spec)],
        "env": [*variables, pod_name],
        "resources": spec["resources"],
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector},
    }
    own = {
        "containers": [container],
        "terminationGracePeriodSeconds": spec["drainSeconds"] + _EXIT_SECONDS,
        "topologySpreadConstraints": [spread],
    }
    template = merge(
        _common(shard_set, secret, defaults),
        {"metadata": {"annotations": annotations}, "spec": own},
    )
    return _finish(template, spec["podTemplate"], selector)


def _later_settings(spec: Object) -> list[str]:
    """Flags, which an image that lacks them refuses, where it would ignore a variable."""
    env = spec["env"]
    flags = ["--vectorized"] if env.get("vectorized") else []
    if "concurrency" in env:
        flags.append(f"--concurrency={env['concurrency']}")
    if mode := _SNAPSHOT_MODES.get(env.get("snapshots")):
        flags.append(f"--snapshots={mode}")
    return flags if env.get("reuse", True) else [*flags, "--no-reuse"]


def gateway_template(shard_set: Object, secret: Object | None, defaults: Defaults) -> Object:
    spec, name = shard_set["spec"], shard_set["metadata"]["name"]
    target = f"dns://{name}.{shard_set['metadata']['namespace']}.svc:{PORT}"
    container = {
        "name": "envpod",
        "command": ["envpod", "gateway", target],
        "resources": spec["gateway"]["resources"],
    }
    own = {
        # A pool keeps to the env that it first saw, so another env needs another gateway.
        "metadata": {"annotations": {f"{names.GROUP}/env": _digest(spec["env"])}},
        "spec": {"containers": [container]},
    }
    template = merge(_common(shard_set, secret, defaults), own)
    return _finish(template, spec["gateway"]["podTemplate"], {names.GATEWAY_LABEL: name})


def _common(shard_set: Object, secret: Object | None, defaults: Defaults) -> Object:
    spec = shard_set["spec"]
    annotations = {}
    variables = _variables(
        ENVSHARD_HOST="0.0.0.0",
        ENVSHARD_PORT=PORT,
        ENVSHARD_IDLE=spec["idleSeconds"],
        ENVSHARD_NO_AUTH=spec["auth"]["mode"] == "None",
        HOME=_HOME,
        **dict.fromkeys(_THREAD_VARIABLES, 1),
    )
    if secret is not None:
        source = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": "token"}}
        variables.append({"name": "ENVSHARD_TOKEN", "valueFrom": source})
        # A pod reads its token once. The UID also salts the digest of a token that was edited.
        token = [secret["metadata"]["uid"], secret["data"]["token"]]
        annotations[f"{names.GROUP}/token"] = _digest(token)
    container = {
        "name": "envpod",
        "image": spec["image"] or defaults.image,
        "env": variables,
        "ports": [{"name": "http", "containerPort": PORT}],
        # /healthz answers while the env is being made, so these two wait only for Python.
        "startupProbe": _probe("/healthz", period=1, failures=300),
        "livenessProbe": _probe("/healthz", period=10, failures=6),
        "readinessProbe": _probe("/readyz", period=2, failures=3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "volumeMounts": [
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "home", "mountPath": _HOME},
        ],
    }
    pod = {
        "containers": [container],
        "automountServiceAccountToken": False,
        # Or a Service called "envshard" would set ENVSHARD_PORT.
        "enableServiceLinks": False,
        # So envpod is not PID 1, which ignores an early SIGTERM and inherits every orphan.
        "shareProcessNamespace": True,
        "imagePullSecrets": [{"name": name} for name in defaults.pull_secrets] or None,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [{"name": "tmp", "emptyDir": {}}, {"name": "home", "emptyDir": {}}],
    }
    return {"metadata": {"annotations": annotations}, "spec": pod}


def _finish(generated: Object, custom: Object, selector: dict[str, str]) -> Object:
    """Adds the user's template, which has no say in where the pod lives or what selects it."""
    merged = merge(generated, custom)
    labels = {
        key: value
        for key, value in merged["metadata"].get("labels", {}).items()
        if key not in (names.SET_LABEL, names.GATEWAY_LABEL)
    }
    labels |= {**selector, names.MANAGED_BY_LABEL: names.MANAGER}
    annotations = merged["metadata"]["annotations"] | {names.TEMPLATE_ANNOTATION: _digest(merged)}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": merged["spec"]}


def _variables(**values: str | int | bool) -> list[Object]:
    def text(value: str | int | bool) -> str:
        # The kubelet expands $(NAME), and reads $$ as $.
        return value.replace("$", "$$") if isinstance(value, str) else json.dumps(value)

    return [{"name": name, "value": text(value)} for name, value in values.items()]


def _probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
