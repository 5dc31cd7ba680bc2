"""For `local(context="fork")`: keeps a fork of the trainer, from which its workers are forked."""

import importlib
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any

from envshard.fingerprint import objects
from envshard.net.stream import close_in_forks


class Template:
    def __init__(self, env: Any, kwargs: dict[str, Any]) -> None:
        given = env, kwargs, objects.of_given(env, kwargs)
        self.requests, theirs = socket.socketpair()
        close_in_forks(self.requests)
        sys.stdout.flush()  # Or each worker would write the buffered output again.
        sys.stderr.flush()
        self._pid = os.fork()
        if not self._pid:
            try:  # Imported by name, since the client must not depend on the server.
                importlib.import_module("envpod.supervisor.template").serve(theirs, given)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()

    def close(self) -> None:
        if self.requests.fileno() >= 0:
            self.requests.close()
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
