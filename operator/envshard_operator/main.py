"""The `envshard-operator` command."""

import argparse
import asyncio
import logging
import os
import sys

try:
    import aiohttp
    from kubernetes.aio import client, config

    from envshard_operator.watches import watch
except ModuleNotFoundError as missing:
    sys.exit(f"envshard-operator: {missing}; install envshard with its [operator] extra")

from envshard_operator.api import Api
from envshard_operator.pods import Defaults
from envshard_operator.reconcile import Reconciler
from envshard_operator.workqueue import WorkQueue

_WORKERS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the shards of each EnvShardSet.")
    option = parser.add_argument
    option("--shard-image", required=True, help="the image of a set that names none")
    option("--pull-secret", action="append", default=[], help="for every shard; repeatable")
    option("--namespace", action="append", default=[], help="to watch; repeatable; default: all")
    option("--health-port", type=int, help="serve /healthz on this port")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("envshard_operator").setLevel(logging.INFO)
    try:
        asyncio.run(_operate(arguments))
    except (config.ConfigException, aiohttp.ClientError, OSError) as error:
        sys.exit(f"envshard-operator: can't use the Kubernetes API: {error!r}")


async def _operate(arguments: argparse.Namespace) -> None:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()  # type: ignore[no-untyped-call]
    else:
        await config.load_kube_config()  # type: ignore[no-untyped-call]
    async with client.ApiClient() as connection:
        api = Api(connection)
        if not await api.has_crd():  # kopf looks only once, and would then watch nothing.
            sys.exit("envshard-operator: the EnvShardSet CRD is missing; install the Helm chart")
        defaults = Defaults(arguments.shard_image, tuple(arguments.pull_secret))
        queue = WorkQueue(Reconciler(api, defaults).reconcile)
        async with asyncio.TaskGroup() as group:
            workers = [group.create_task(queue.work()) for _ in range(_WORKERS)]
            await watch(queue, arguments.namespace, arguments.health_port)
            for worker in workers:
                worker.cancel()
