"""`envshard deploy`, `list`, `logs` and `delete`."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from rich.table import Table
from rich.text import Text as RichText

from envshard.cli import flags
from envshard.cli.actions import AsJson
from envshard.cli.running import as_text, console, one_line
from envshard.deploy import changes, manifests, packing
from envshard.deploy.logs import PodLogs
from envshard.deploy.manifests import DeployFlags
from envshard.deploy.pods import read_release
from envshard.deploy.rollout import Rollout
from envshard.env_settings import EnvSettings
from envshard.kube.api import KubernetesApi, ask_for, sets_path
from envshard.targets.parsing import parse_set

SetTarget = Annotated[str, typer.Argument(metavar="k8s://NAMESPACE/NAME")]
Text = str | None


def _help(text: str, *names: str, **rest: Any) -> Any:
    return typer.Option(*names, help=text, **rest)


@flags.with_settings()
def deploy(
    env: flags.Env,
    settings: EnvSettings,
    name: Annotated[Text, _help("The set's name (default: from the env's).")] = None,
    namespace: Annotated[Text, _help("Default: your kubeconfig's.")] = None,
    folder: Annotated[Path, _help("The folder to pack.", "--from", metavar="DIR")] = Path(),
    requirements: Annotated[
        Path | None, _help("For pip (default: the folder's requirements.txt).", metavar="FILE")
    ] = None,
    shards: Annotated[
        int | None,
        _help("How many (default: as before, or 1); with --max-shards, the fewest.", min=0),
    ] = None,
    max_shards: Annotated[int | None, _help("Autoscale, up to this many.", min=1)] = None,
    image: Annotated[Text, _help("The image to run in (default: the chart's).")] = None,
    cpu: Annotated[Text, _help("Each shard's request, such as 1 or 500m.")] = None,
    memory: Annotated[Text, _help("Each shard's request, such as 2Gi.")] = None,
    snapshot_key_secret: Annotated[Text, _help("A Secret whose key signs snapshots.")] = None,
    dry_run: Annotated[
        bool, _help("List the files and print the set; no more.", "--dry-run")
    ] = False,
    no_trial_reset: Annotated[
        bool, _help("For an env whose reset needs options.", "--no-trial-reset")
    ] = False,
    cpu_limit: Annotated[Text, _help("Each shard's limit, such as 2.")] = None,
    memory_limit: Annotated[Text, _help("Each shard's limit, such as 4Gi.")] = None,
    tls: Annotated[
        bool | None,
        _help("Only TLS, or none (default: as before, or either).", "--tls/--no-tls"),
    ] = None,
    gateway: Annotated[
        bool | None,
        _help("For HTTP clients (default: as before, or none).", "--gateway/--no-gateway"),
    ] = None,
    include: Annotated[
        list[str] | None, _help("Pack these files although they look secret.", metavar="PATTERN")
    ] = None,
    replace: Annotated[
        bool, _help("Take another's set over, or cut its trainers off.", "--replace")
    ] = False,
) -> None:
    """Serve an env from this folder on Kubernetes, and print its target once it works."""
    if shards == 0 and max_shards is None:
        raise ValueError("--shards 0 would never wake; use --max-shards for a set that may sleep")
    if shards and max_shards and shards > max_shards:
        raise ValueError(f"--shards {shards} is above --max-shards {max_shards}")
    name = manifests.check_name("--name", name or manifests.name_for(env))
    if namespace is not None:
        manifests.check_name("--namespace", namespace, 63, "a-z0-9")
    manifests.check_amounts(cpu, memory)
    manifests.check_amounts(cpu_limit, memory_limit, "-limit")
    stated = settings.spec_fields()
    if stated["sandbox"] and not settings.sandbox:
        raise ValueError(f"--sandbox-{next(iter(stated['sandbox']))} needs --sandbox")
    stated["env"] = {"id": env, **stated["env"]}
    tries_reset = settings.replayable and not no_trial_reset  # A reset may have effects too.
    given = DeployFlags(
        stated,
        tries_reset,
        shards,
        max_shards,
        image,
        cpu,
        memory,
        snapshot_key_secret,
        cpu_limit,
        memory_limit,
        tls,
        gateway,
        replace,
    )

    package = packing.pack(folder, requirements, include or ())
    for file, kind in package.left_out.items():
        _say(f"left out {file}: {kind}. To pack it, pass --include {shlex.quote(file)}")
    size = f"{len(package.data) / 2**10:,.1f} KiB"
    _say(f"packed {len(package.files)} files of {folder}: {size}, code {package.digest[:12]}")
    if dry_run:
        for file in package.files:
            _say(f"  {file}")
        made = manifests.shard_set(namespace, name, manifests.spec(name, package, given, {}))
        print(yaml.safe_dump(made, sort_keys=False), end="")
        return
    api = KubernetesApi()
    namespace = namespace or api.credentials.namespace
    Rollout(api, namespace, name, _say).deploy(package, given)
    print(f"k8s://{namespace}/{name}")


def list_sets(
    namespace: Annotated[Text, _help("Default: your kubeconfig's.")] = None, as_json: AsJson = False
) -> None:
    """Show a namespace's sets: their envs, sizes, states and releases, and who deployed them."""
    if namespace is not None:
        manifests.check_name("--namespace", namespace, 63, "a-z0-9")
    api = KubernetesApi()
    namespace = namespace or api.credentials.namespace
    permission = f"list envshardsets in {namespace}"
    found = api.call("GET", sets_path(namespace), permission, ask_for("researcher"))["items"]
    with ThreadPoolExecutor(8) as threads:
        rows = [*threads.map(partial(_row, api), found)]
    if as_json:
        print(json.dumps(rows))
    elif rows:
        table = Table(*(name.replace("_", " ") for name in rows[0]), box=None)
        for row in rows:
            table.add_row(*(RichText(one_line(str(cell))) for cell in row.values()))
        console().print(table)
    else:
        _say(f"the namespace {namespace} has no set")


def _row(api: KubernetesApi, shard_set: Any) -> dict[str, Any]:
    metadata, status = shard_set["metadata"], shard_set["status"]
    state: Any = next((c for c in status.get("conditions", []) if c["status"] == "True"), {})
    release = read_release(api, metadata["namespace"], metadata["name"])
    return {
        "target": f"k8s://{metadata['namespace']}/{metadata['name']}",
        "env": shard_set["spec"]["env"]["id"],
        "ready": status.get("readyShards", 0),
        "wanted": status.get("wantedShards", 0),
        "state": state.get("reason", ""),
        "release": release or status.get("release", ""),
        "deployed_by": metadata.get("annotations", {}).get(changes.DEPLOYED_BY, ""),
    }


def logs(
    target: SetTarget,
    follow: Annotated[bool, _help("Go on, also with new pods.", "--follow", "-f")] = False,
    tail: Annotated[int | None, _help("Only each log's last lines.", min=0)] = None,
) -> None:
    """Print what a set's shards and gateway have written."""
    (namespace, name), api = parse_set(target), KubernetesApi()
    _check_exists(api, namespace, name)

    def show(pod: str, line: str) -> None:
        label = "" if line.startswith((f"[{pod}]", f"[{pod} slot ")) else f"[{pod}] "
        sys.stdout.write(f"{label}{as_text(line)}\n")
        sys.stdout.flush()

    if follow:
        with suppress(KeyboardInterrupt):
            PodLogs(api, namespace).follow_all(name, tail, show)
    elif not PodLogs(api, namespace).show_all(name, tail, show):
        _say(f"{target} has no pod that has started")


def delete(target: SetTarget) -> None:
    """Delete a set, with its pods, its code and its token."""
    (namespace, name), api = parse_set(target), KubernetesApi()
    _check_exists(api, namespace, name)
    path, permission = f"{sets_path(namespace)}/{name}", f"delete envshardsets in {namespace}"
    api.call("DELETE", path, permission, ask_for("researcher"))
    _say(f"deleted {target}")


def _check_exists(api: KubernetesApi, namespace: str, name: str) -> None:
    path, permission = f"{sets_path(namespace)}/{name}", f"get envshardsets in {namespace}"
    if api.get(path, permission, ask_for("researcher")) is None:
        raise ValueError(f"there is no EnvShardSet {name!r} in the namespace {namespace!r}")


def _say(line: str) -> None:
    print(as_text(line), file=sys.stderr, flush=True)
