"""Shards, and the faults that they suffer."""

import signal
import time

from tests.support.proxy import Proxy
from tests.support.shards import free_port, wait_until


class Place:
    """A shard behind a proxy, at an address that outlives both."""

    def __init__(self, shards, arguments):
        self._shards, self._arguments = shards, arguments
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._start()

    def suffer(self, fault, rng, is_given_up):
        if fault == "worker":
            self.server.kill_worker()
        elif fault == "cut":
            cuts, deadline = self.proxy.cuts, time.monotonic() + 1
            self.proxy.cut_after(rng.randrange(300), rng.choice(["up", "down"]))
            wait_until(lambda: self.proxy.cuts > cuts or time.monotonic() > deadline)
            if self.proxy.cuts == cuts:  # Nobody uses this shard just now.
                self.proxy.cut()
        elif fault == "sigstop":
            self.server.signal_all(signal.SIGSTOP)
            deadline = time.monotonic() + (30 if rng.random() < 0.05 else rng.random() / 2)
            wait_until(lambda: is_given_up() or time.monotonic() > deadline)
            self.server.signal_all(signal.SIGCONT)
        else:
            self.server.kill() if fault == "shard" else self.server.process.terminate()
            self.server.process.wait(60)
            self.proxy.close()
            self._shards.forget(self.server)
            self._start()
        self.server.ready()

    def _start(self):
        flags = "--client-kwargs", "*", "--drain", 3
        self.server = self._shards.start(*self._arguments, *flags)
        self.proxy = Proxy(self.server.port, self._port)
