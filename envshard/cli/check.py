"""`envshard check`: finds out which settings an env needs, and prints a manifest with them."""

import json
import logging
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import envshard
from envshard.cli import flags, trials
from envshard.cli.actions import AsJson, Choices, JsonChoices, Options
from envshard.cli.player import Inputs
from envshard.cli.running import one_line
from envshard.deploy.manifests import name_for
from envshard.env_settings import SETTINGS, EnvSettings, parse_object
from envshard.errors import WrongSetting

Report = dict[str, Any]
Start = Callable[..., envshard.Pool]

_SLOTS = 64
_BASE_MIB = 200  # An idle shard, and room for its buffers.
_WAITING_MS, _WAITING_CPU_SHARE = 10, 0.25  # A step this long, on this little CPU, is waiting.

_MANIFEST = """\
apiVersion: envshard.dev/v1alpha1
kind: EnvShardSet
metadata:
  name: {name}
spec:
  shards: 4  # Each asks for one core, below.
  # image: one that holds envshard and your env
  env:
{env}{sandbox}
  slotsPerShard: {slots}  # The memory below is for this many envs.
  resources:
    requests: {{cpu: "1", memory: {memory}Mi}}
"""
_SANDBOX = "\n  sandbox: {enabled: true}  # Name its images here. Add its commands' memory below."


@flags.with_settings("kwargs")
def check(
    env: flags.Env,
    settings: EnvSettings,
    action: Choices = None,
    as_json: AsJson = False,
    action_json: JsonChoices = None,
    options: Options = "{}",
) -> None:
    """Say whether an env can be served and recovered, with which settings, and what it costs."""
    arguments, row = settings.kwargs, parse_object(options, "--options")
    logging.getLogger("envshard").setLevel(logging.ERROR)  # The worker is killed on purpose.
    warnings.simplefilter("ignore", RuntimeWarning)
    start: Start = partial(
        envshard.local, env, shards=1, kwargs=arguments, timeout=600, record=False
    )
    inputs = Inputs(action, action_json, row or None)
    start, interference, (info, costs, problem) = _find_how_to_run(
        partial(start, snapshots="never"), inputs
    )
    report: Report = {"env": env, "servable": True, **costs, "interference": interference}
    report |= {"replayable": problem is None, "problem": problem and problem.cause}
    report |= _try_snapshots(start, inputs, problem)
    report["settings"] = _settings(report, problem, info)
    fields = {"id": env, "kwargs": arguments, "replayable": True, **report["settings"]}
    report["manifest"] = _MANIFEST.format(
        name=name_for(env),
        env="\n".join(f"    {name}: {json.dumps(value)}" for name, value in fields.items()),
        sandbox=_SANDBOX if report["sandbox"] else "",
        slots=_SLOTS,
        memory=math.ceil(max(_BASE_MIB, report["shard_mib"]) + _SLOTS * report["instance_mib"]),
    )
    print(json.dumps(report) + "\n" if as_json else _in_words(report, problem), end="")


def _find_how_to_run(start: Start, inputs: Inputs) -> tuple[Start, str | None, trials.Findings]:
    """Returns `start` with any needed setting, why isolation is needed, and the findings."""
    try:
        pool = start()
    except WrongSetting as error:
        if error.setting != "vectorized":
            raise
        start = partial(start, vectorized=True)
        return start, None, trials.examine(start(), inputs)
    isolated = partial(start, isolation="process")
    try:
        found = trials.examine(pool, inputs)
    except (envshard.EnvError, envshard.EpisodeLost) as error:
        why = f"several of them in one process failed: {error}"
        return isolated, why, trials.examine(isolated(), inputs)
    if found.problem and not found.problem.is_deterministic:
        apart = trials.examine(isolated(), inputs)
        if not apart.problem or apart.problem.is_deterministic:
            return isolated, "in one process, they changed each other's results", apart
    return start, None, found


def _try_snapshots(start: Start, inputs: Inputs, problem: trials.Problem | None) -> Report:
    """The report's `snapshots` is the mode that the env needs, or None if the default works."""
    is_deterministic = not problem or problem.is_deterministic
    try:
        with start(snapshots="step") as pool:
            failure = trials.try_copies(pool, inputs, is_deterministic)
            report: Report = {"snapshot_problem": failure, **trials.measure_snapshots(pool)}
            report["sandbox"] = not failure and trials.has_sandbox(pool, inputs)
    except envshard.EnvError as error:
        failure = error.reason if isinstance(error, WrongSetting) else str(error)
        report = {"snapshot_problem": failure, "sandbox": False}
    with start(snapshots="auto") as pool:
        lack = trials.try_copies(pool, inputs, is_deterministic)
    return report | {"copy_problem": lack, "snapshots": "step" if lack and not failure else None}


def _settings(report: Report, problem: trials.Problem | None, info: envshard.EnvInfo) -> Report:
    """The fields of `spec.env` that should not have their default."""
    settings: Report = {}
    own_ms = report["step_ms"] - report["step_queued_ms"]
    is_idle = report["step_cpu_ms"] < _WAITING_CPU_SHARE * own_ms
    if info.native_autoreset_mode:
        settings["vectorized"] = True
    elif info.concurrency == 1 and is_idle and own_ms > _WAITING_MS:
        settings["concurrency"] = _SLOTS
    if report["interference"]:
        settings["isolation"] = SETTINGS["isolation"].in_spec("process")
    if report["snapshots"]:
        settings["snapshots"] = SETTINGS["snapshots"].in_spec(report["snapshots"])
    elif report["copy_problem"] and not (problem and problem.replays_if_seeded):
        settings["replayable"] = False
    return settings


def _in_words(report: Report, problem: trials.Problem | None) -> str:
    settings, lines = report["settings"], [f"{report['env']} can be served."]
    if "vectorized" in settings:
        lines.append("It is a native vector env, so it needs vectorized=True.")
    if report["interference"]:
        lines.append(f'Its instances need isolation="process": {report["interference"]}.')
    if problem:
        lines.append(f"Replay alone cannot rebuild it: {problem.cause}.")
    if report["copy_problem"]:
        lines.append(f"With no settings, a copy of it failed: {report['copy_problem']}.")
    else:
        lines.append("With no settings, its copies went on as it did.")
    if report["snapshot_problem"]:
        lines.append(f"Snapshots do not work: {report['snapshot_problem']}.")
    else:
        if report["snapshots"]:
            lines.append('It needs snapshots="step".')
        lines.append(
            "A snapshot takes {snapshot_kib:.3g} KiB and {snapshot_ms:.3g} ms.".format(**report)
        )
    if problem and problem.replays_if_seeded and report["copy_problem"]:
        lines.append(
            "Episodes with a seed replay, as those of pool.episode, pool.group and the LLM "
            "adapters do. A vector's later episodes have none, and are lost with their shard."
        )
    lines.append("A step takes {step_ms:.3g} ms, with the round trip.".format(**report))
    if "concurrency" in settings:
        lines.append(f"It mostly waits, so concurrency={_SLOTS} lets one shard run many at once.")
    lines.append(
        "An instance takes {instance_ms:.3g} ms and {instance_mib:.2f} MiB.".format(**report)
    )
    return "".join(f"# {one_line(line)}\n" for line in lines) + str(report["manifest"])
