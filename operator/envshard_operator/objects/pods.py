"""From a set's spec to the pod templates of its shards and its gateway.

The API server has filled in the CRD's defaults.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from envshard_operator import names
from envshard_operator.names import Object
from envshard_operator.objects.merge import merge

PORT = 8000
_USER = 10001
_HOME = "/home/envshard"
_CODE = "/opt/envshard"  # `envpod unpack` makes its folders "code" and "venv".
_PARTS = "/opt/envshard-parts"
_PULL_SECRETS = "/etc/envshard/pull-secrets"
_TLS = "/etc/envshard/tls"
_SYSTEM_CA = "/etc/ssl/certs/ca-certificates.crt"
_EXIT_SECONDS = 10
_SECOND_TOKEN = "second-token"
# The cluster autoscaler would otherwise keep a node for the sake of a pod's emptyDir.
_EVICTABLE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
# An image's files have several owners, so its sandbox needs a range of user ids. Only newuidmap and
# newgidmap, which map that range, can take these capabilities.
_WITH_ID_RANGE = {
    "name": "envpod",
    "securityContext": {
        "allowPrivilegeEscalation": True,
        "capabilities": {"add": ["SETGID", "SETUID"]},
    },
}
# The flag for each field of a spec. A flag that begins with "no-" is given if its field is false.
_FLAGS = {
    "slotsPerShard": "slots",
    "slotsPerClient": "slots-per-client",
    "startTimeoutSeconds": "start-timeout",
    "stepTimeoutSeconds": "step-timeout",
    "leaseSeconds": "lease",
    "idleSeconds": "idle",
    "drainSeconds": "drain",
    "env.clientKwargs": "client-kwargs",
    "env.replayable": "no-replay",
    "env.vectorized": "vectorized",
    "env.concurrency": "concurrency",
    "env.snapshots": "snapshots",
    "env.reuse": "no-reuse",
    "env.isolation": "isolation",
    "env.instanceMemory": "instance-memory",
    "sandbox.enabled": "sandbox",
    "sandbox.images": "sandbox-images",
    "sandbox.hosts": "sandbox-hosts",
    "sandbox.memory": "sandbox-memory",
    "sandbox.disk": "sandbox-disk",
    "sandbox.runtime": "sandbox-runtime",
}
_CHOICES = {
    "Never": "never",
    "Periodic": "periodic",
    "EveryStep": "step",
    "Native": "native",
    "GVisor": "gvisor",
    "None": "none",
    "Process": "process",
}
# A library sizes its thread pool by the node's cores, whatever the pod's share of them is.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Defaults:
    """What the operator was installed with."""

    image: str
    pull_secrets: tuple[str, ...] = ()
    requests: Object = field(default_factory=dict)
    platform_user: bool = False
    network_policy: Object | None = None
    sandbox_pod: Object | None = None  # The part of a pod's spec that lets it make sandboxes.
    own_account: tuple[str, str] | None = None  # The operator's namespace and service account.
    gateway_requests: Object = field(default_factory=dict)


def shard_template(
    shard_set: Object,
    secret: Object | None,
    defaults: Defaults,
    key: Object | None = None,
    tls: Object | None = None,
) -> Object:
    """`secret`, `key` and `tls` are the Secrets with the token, the snapshot key and the TLS
    key."""
    spec, env = shard_set["spec"], shard_set["spec"]["env"]
    selector = {names.SET_LABEL: shard_set["metadata"]["name"]}
    # The kwargs may hold secrets, and any user of a node can read a command line.
    variables = _variables(
        ENVSHARD_ENV=env["id"],
        ENVSHARD_KWARGS=env.get("kwargsJson") or json.dumps(env["kwargs"], sort_keys=True),
        ENVSHARD_TERMINATION_LOG="/dev/termination-log",
    )
    annotations = {}
    if key is not None:
        source = {"secretKeyRef": {"name": key["metadata"]["name"], "key": "key"}}
        variables.append({"name": "ENVSHARD_SNAPSHOT_KEY", "valueFrom": source})
        # All shards must have the same key, so a changed key rolls them.
        salted = [key["metadata"]["uid"], key["data"]["key"]]
        annotations[f"{names.GROUP}/snapshot-key"] = digest(salted)
    pod_name = {"name": "ENVSHARD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    container = {
        "name": "envpod",
        "command": [
            "envpod",
            "serve",
            *_flags(spec, *_FLAGS),
            *_tls_flags(spec, tls),
        ],
        "env": [*variables, pod_name],
        "resources": _with_default_requests(spec["resources"], defaults.requests),
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector},
        "matchLabelKeys": ["pod-template-hash"],  # A rollout's old pods must not count.
    }
    own = {
        "containers": [container],
        "terminationGracePeriodSeconds": spec["drainSeconds"] + _EXIT_SECONDS,
        "topologySpreadConstraints": [spread],
    }
    template = merge(
        _common(shard_set, secret, defaults, tls),
        {"metadata": {"annotations": annotations}, "spec": own},
    )
    if has_sandboxes(spec):
        template = merge(template, {"spec": defaults.sandbox_pod or {}})
        template = merge(template, {"spec": _pull_secrets(merge(template, spec["podTemplate"]))})
    if "code" in spec:
        template = merge(template, {"spec": _code(spec["code"], template["spec"]["containers"][0])})
    # This comes after `_code`, or the init container would copy these capabilities.
    if has_sandboxes(spec) and _needs_id_range(spec["sandbox"]):
        template = merge(template, {"spec": {"containers": [_WITH_ID_RANGE]}})
    return _finish(template, spec["podTemplate"], selector)


def offers_tls(spec: Object) -> bool:
    """With `tls.enabled` unset, pods answer both TLS and plain text."""
    return bool(spec.get("tls", {}).get("enabled", True))


def _demands_tls(spec: Object) -> bool:
    return bool(spec.get("tls", {}).get("enabled", False))


def _has_own_ca(spec: Object) -> bool:
    return "secretName" not in spec.get("tls", {})


def has_sandboxes(spec: Object) -> bool:
    return bool(spec.get("sandbox", {}).get("enabled"))


def _needs_id_range(sandbox: Object) -> bool:
    """gVisor needs none, since its kernel has user ids of its own."""
    return bool(sandbox.get("images")) and sandbox.get("runtime") != "GVisor"


def _pull_secrets(template: Object) -> Object:
    """The shard pulls its sandboxes' images itself, with the logins of its pod."""
    secrets = [each["name"] for each in template["spec"].get("imagePullSecrets") or []]
    sources = [
        {
            "name": name,
            "optional": True,
            "items": [{"key": ".dockerconfigjson", "path": f"{n}.json"}],
        }
        for n, name in enumerate(secrets)
    ]
    mount = {"name": "envshard-pull-secrets", "mountPath": _PULL_SECRETS, "readOnly": True}
    variables = _variables(ENVSHARD_PULL_SECRETS=_PULL_SECRETS)
    container = {"name": "envpod", "env": variables, "volumeMounts": [mount]}
    volume = {"name": mount["name"], "projected": {"sources": [{"secret": s} for s in sources]}}
    return {"containers": [container], "volumes": [volume]} if secrets else {}


def _with_default_requests(resources: Object, defaults: Object) -> Object:
    """A limit counts as a request, as it does for Kubernetes."""
    own = resources.get("requests", {})
    added = {k: v for k, v in defaults.items() if k not in own | resources.get("limits", {})}
    return resources | {"requests": own | added} if added else resources


def _code(code: Object, container: Object) -> Object:
    """An init container unpacks the code and installs its requirements, into a volume that the
    shard then runs from."""
    mount = {"name": "envshard-code", "mountPath": _CODE}
    parts = {"name": "envshard-parts", "mountPath": _PARTS, "readOnly": True}
    command = ["envpod", "unpack", _PARTS, _CODE, f"--digest={code['digest']}"]
    if "requirements" in code:
        command.append(f"--requirements={_literal(code['requirements'])}")
    shared = "image", "resources", "securityContext", "terminationMessagePolicy"
    unpack = {
        "name": "unpack",
        "command": command,
        "env": _variables(HOME=_HOME),
        "volumeMounts": [
            *(m for m in container["volumeMounts"] if m["mountPath"] != _TLS),
            mount,
            parts,
        ],
        **{name: container[name] for name in shared},
    }
    trial = ["--trial-reset"] if code.get("trialReset") else []
    shard = {
        "name": "envpod",
        "command": [f"{_CODE}/venv/bin/python", "-P", "-m", *container["command"], *trial],
        "workingDir": f"{_CODE}/code",
        "env": _variables(ENVSHARD_CODE=code["digest"][:12]),
        "volumeMounts": [mount],
    }
    sources = [
        {"configMap": {"name": name, "items": [{"key": "part", "path": f"{index:03}"}]}}
        for index, name in enumerate(code["configMaps"])
    ]
    volumes = [
        {"name": mount["name"], "emptyDir": {}},
        {"name": parts["name"], "projected": {"sources": sources}},
    ]
    return {"initContainers": [unpack], "containers": [shard], "volumes": volumes}


def _tls_flags(spec: Object, tls: Object | None) -> list[str]:
    if tls is None:
        return []
    return [f"--tls={_TLS}"] if _demands_tls(spec) else [f"--tls={_TLS}", "--allow-plain"]


def second_token(secret_name: str) -> list[Object]:
    """The variables by which a pod also accepts the Secret's second token, if there is one."""
    source = {"secretKeyRef": {"name": secret_name, "key": _SECOND_TOKEN, "optional": True}}
    second = {"name": "ENVSHARD_SECOND_TOKEN", "valueFrom": source}
    return [*_variables(ENVSHARD_TWO_TOKENS=True), second]


def _tls_files(shard_set: Object, tls: Object) -> Object:
    """Mounts the TLS files, which the kubelet keeps up to date. The CA's key is not mounted."""
    name, annotations = tls["metadata"]["name"], {}
    sources: list[Object] = [{"secret": {"name": name}}]
    if _has_own_ca(shard_set["spec"]):
        only_key = {"name": name, "items": [{"key": "tls.key", "path": "tls.key"}]}
        sources = [{"secret": only_key}, {"configMap": {"name": name}}]
        # New keys come in a new Secret, whose UID rolls the pods.
        annotations[f"{names.GROUP}/tls"] = digest(tls["metadata"]["uid"])
    mount = {"name": "envshard-tls", "mountPath": _TLS, "readOnly": True}
    pod = {
        "containers": [{"name": "envpod", "volumeMounts": [mount]}],
        "volumes": [{"name": mount["name"], "projected": {"sources": sources}}],
    }
    return {"metadata": {"annotations": annotations}, "spec": pod}


def _flags(spec: Object, *fields: str) -> list[str]:
    flags = []
    for path in fields:
        parent, _, name = path.rpartition(".")
        flag, value = _FLAGS[path], (spec.get(parent, {}) if parent else spec).get(name)
        if isinstance(value, bool):
            if value != flag.startswith("no-"):
                flags.append(f"--{flag}")
        elif value not in (None, []):
            text = ",".join(value) if isinstance(value, list) else _CHOICES.get(value, str(value))
            flags.append(f"--{flag}={_literal(text)}")
    return flags


def gateway_template(
    shard_set: Object,
    secret: Object | None,
    defaults: Defaults,
    tls: Object | None = None,
) -> Object:
    spec, name = shard_set["spec"], shard_set["metadata"]["name"]

    def address(service: str) -> str:
        return f"dns://{service}.{shard_set['metadata']['namespace']}.svc:{PORT}"

    command = ["envpod", "gateway", address(name), *_tls_flags(spec, tls)]
    command += _flags(spec, "idleSeconds", "drainSeconds")
    command.append(f"--peers={address(names.gateways_name(name))}")
    if tls:
        has_ca = _has_own_ca(spec) or tls["data"].get("ca.crt")
        command.append(f"--ca={f'{_TLS}/ca.crt' if has_ca else _SYSTEM_CA}")
    if "autoscale" in spec:
        command.append(f"--wait-for-shards={spec['startTimeoutSeconds']}")
    resources = _with_default_requests(spec["gateway"]["resources"], defaults.gateway_requests)
    container = {"name": "envpod", "command": command, "resources": resources}
    # A pool keeps to the env that it first saw, so another env needs another gateway.
    env = [spec["env"], spec["code"]["digest"]] if "code" in spec else spec["env"]
    own = {
        "metadata": {"annotations": {f"{names.GROUP}/env": digest(env)}},
        "spec": {
            "containers": [container],
            "terminationGracePeriodSeconds": spec["drainSeconds"] + _EXIT_SECONDS,
        },
    }
    template = merge(_common(shard_set, secret, defaults, tls), own)
    return _finish(template, spec["gateway"]["podTemplate"], {names.GATEWAY_LABEL: name})


def _common(
    shard_set: Object, secret: Object | None, defaults: Defaults, tls: Object | None
) -> Object:
    spec = shard_set["spec"]
    annotations = dict(_EVICTABLE)
    variables = _variables(
        ENVSHARD_HOST="0.0.0.0",
        ENVSHARD_PORT=PORT,
        ENVSHARD_NO_AUTH=spec["auth"]["mode"] == "None",
        HOME=_HOME,
        **dict.fromkeys(_THREAD_VARIABLES, 1),
    )
    if secret is not None:
        source: Object = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": "token"}}
        variables.append({"name": "ENVSHARD_TOKEN", "valueFrom": source})
        # A pod reads its token once, so a changed token must roll the pods. The UID salts the
        # digest, since an edited token may be easy to guess.
        token = [secret["metadata"]["uid"], secret["data"]["token"]]
        variables += second_token(secret["metadata"]["name"])
        if second := secret["data"].get(_SECOND_TOKEN):
            token.append(second)
        annotations[f"{names.GROUP}/token"] = digest(token)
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
        # With links, a Service called "envshard" would set ENVSHARD_PORT.
        "enableServiceLinks": False,
        # This keeps envpod from being PID 1, which ignores an early SIGTERM and inherits orphans.
        "shareProcessNamespace": True,
        "imagePullSecrets": [{"name": name} for name in defaults.pull_secrets] or None,
        "securityContext": {
            "runAsNonRoot": True,
            **({} if defaults.platform_user else {"runAsUser": _USER, "runAsGroup": _USER}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [{"name": "tmp", "emptyDir": {}}, {"name": "home", "emptyDir": {}}],
    }
    template = {"metadata": {"annotations": annotations}, "spec": pod}
    return dict(merge(template, _tls_files(shard_set, tls))) if tls else template


def _finish(generated: Object, custom: Object, selector: dict[str, str]) -> Object:
    """Adds the user's template, except for its name, its namespace and the selectors' labels."""
    merged = merge(generated, custom)
    marks = {names.TEMPLATE_ANNOTATION: digest(merged)}
    labels = {
        key: value
        for key, value in merged["metadata"].get("labels", {}).items()
        if key not in (names.SET_LABEL, names.GATEWAY_LABEL)
    }
    labels |= {**selector, names.MANAGED_BY_LABEL: names.MANAGER}
    annotations = merged["metadata"]["annotations"] | marks
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": merged["spec"]}


def _variables(**values: str | int | bool) -> list[Object]:
    def text(value: str | int | bool) -> str:
        return _literal(value) if isinstance(value, str) else json.dumps(value)

    return [{"name": name, "value": text(value)} for name, value in values.items()]


def _literal(text: str) -> str:
    """The kubelet expands $(NAME), and reads $$ as $."""
    return text.replace("$", "$$")


def _probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
