"""Shards with no settings, and the four things that a training run must get through."""

from tests.support.shards import free_port, wait_until

OTHER_KEY = {"ENVSHARD_SNAPSHOT_KEY": "another machine's"}


class Site:
    """It begins with one shard, and has room for a second."""

    def __init__(self, shards, env, *flags):
        self._shards, self._arguments = shards, (env, *flags)
        self._ports = free_port(), free_port()
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        self.first = shards.start(*self._arguments, port=self._ports[0]).ready()

    def kill(self):
        self.first.kill_worker()

    def add_shard(self, pool):
        self._shards.start(*self._arguments, port=self._ports[1]).ready()
        wait_until(lambda: len(pool.shards) == 2)

    def drain(self, pool):
        """Call after `add_shard`."""
        self.first.process.terminate()
        wait_until(lambda: pool.shards is None or self.first.process.poll() is not None)

    def elsewhere(self):
        """The URL of a shard with another key."""
        return self._shards.start(*self._arguments, variables=OTHER_KEY).ready().url
