"""The `envshard-operator` command."""

import argparse
import asyncio
import json
import logging
import os
import sys
from contextlib import AsyncExitStack

try:
    import aiohttp
    from kubernetes.aio import client, config

    from envshard_operator import monitoring
    from envshard_operator.leadership import Leadership
    from envshard_operator.scaling.autoscaler import Autoscaler
    from envshard_operator.scaling.loads import PodReader
    from envshard_operator.watches import watch
except ModuleNotFoundError as missing:
    sys.exit(f"envshard-operator: {missing}; install envshard with its [operator] extra")

from envshard_operator.api import Api
from envshard_operator.objects.pods import Defaults
from envshard_operator.reconcile import Reconciler
from envshard_operator.workqueue import Key, Outcome, WorkQueue

# The API server stores JSON of up to 10,000 levels. A RecursionError in one set's JSON would end
# the watch of all sets.
_RECURSION_LIMIT = 25_000


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the shards of each EnvShardSet.")
    option = parser.add_argument
    option("--shard-image", required=True, help="the image of a set that names none")
    option("--pull-secret", action="append", default=[], help="for every shard; repeatable")
    option("--namespace", action="append", default=[], help="to watch; repeatable; default: all")
    option("--health-port", type=int, help="serve /healthz and /metrics on this port")
    option("--log-level", default="info", choices=["debug", "info", "warning", "error"])
    option("--shard-requests", type=json.loads, default={}, help="for a set that has none; JSON")
    option("--gateway-requests", type=json.loads, default={}, help="likewise; JSON")
    option("--platform-user", action="store_true", help="leave the pods' user id to the platform")
    option("--network-policy", type=json.loads, help="make one for each set, with this; JSON")
    option("--sandbox-pod", type=json.loads, help="for the pods of a set with sandboxes; JSON")
    option(
        "--own-account",
        nargs=2,
        metavar=("NAMESPACE", "NAME"),
        help="which no set may use",
    )
    arguments = parser.parse_args()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("envshard_operator").setLevel(arguments.log_level.upper())
    try:
        asyncio.run(_operate(arguments))
    except (config.ConfigException, aiohttp.ClientError, OSError) as error:
        sys.exit(f"envshard-operator: can't use the Kubernetes API: {error!r}")


async def _operate(arguments: argparse.Namespace) -> None:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()  # type: ignore[no-untyped-call]
    else:
        await config.load_kube_config()  # type: ignore[no-untyped-call]
    # A connection that is kept open would hold up a gateway's drain.
    to_pods = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
    async with client.ApiClient() as connection, to_pods, AsyncExitStack() as stack:
        api = Api(connection)
        # kopf looks for the CRD only once, and would watch nothing if it came later.
        if not await api.has_crd():
            sys.exit("envshard-operator: the EnvShardSet CRD is missing; install the Helm chart")
        defaults = Defaults(
            arguments.shard_image,
            tuple(arguments.pull_secret),
            arguments.shard_requests,
            arguments.platform_user,
            arguments.network_policy,
            arguments.sandbox_pod,
            (arguments.own_account[0], arguments.own_account[1]) if arguments.own_account else None,
            arguments.gateway_requests,
        )
        reader, metrics = PodReader(to_pods), monitoring.Metrics()
        leadership = None
        # The Lease has its own connection, so that no set's requests delay a renewal.
        if defaults.own_account:
            own = Api(await stack.enter_async_context(client.ApiClient()))
            leadership = Leadership(own, *defaults.own_account, metrics.statuses.clear)
            stack.push_async_callback(leadership.release)

        async def reconcile(key: Key) -> Outcome:
            if leadership:
                await leadership.wait()
            return await reconciler.reconcile(key)

        queue = WorkQueue(reconcile)
        autoscaler = Autoscaler(reader, queue.add)
        reconciler = Reconciler(api, defaults, reader, autoscaler, metrics)
        async with monitoring.serving(metrics, arguments.health_port), asyncio.TaskGroup() as group:
            tasks = [group.create_task(autoscaler.run()), group.create_task(queue.work())]
            if leadership:
                tasks.append(group.create_task(leadership.run()))
            await watch(queue, autoscaler.wake, arguments.namespace)
            for task in tasks:
                task.cancel()
