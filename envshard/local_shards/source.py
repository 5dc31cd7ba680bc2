"""Shards as child processes, started as the operator starts a pod: `envpod serve` and variables."""

import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, NamedTuple

from envshard import compiled
from envshard.core.shards.link import Endpoint
from envshard.env_settings import EnvSettings
from envshard.errors import EnvError, StartFailure
from envshard.fingerprint import sources
from envshard.local_shards import snapshot_key, trainer_state
from envshard.local_shards.forking import Template
from envshard.net.calls import NO_SIGNAL
from envshard.net.stream import close_in_forks, require_unix
from envshard.protocol.messages import Health
from envshard.targets.source import Fail, Publish, Source, http_url

log = logging.getLogger("envshard")

EnvName = str | Callable[..., Any]

_EXIT_SECONDS = 10.0
_BUFFER_BYTES = 2**21
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def listen(host: str, port: int) -> socket.socket:
    # A pod may have only an IPv6 address, which the operator cannot know when it says 0.0.0.0.
    in_a_pod = host == "0.0.0.0" and "KUBERNETES_SERVICE_HOST" in os.environ
    if both := (in_a_pod or host == "::") and socket.has_dualstack_ipv6():
        host = "::"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None


class Script(NamedTuple):
    """What `local` was given, which only this process has."""

    env: EnvName
    kwargs: dict[str, Any]
    context: str


class LocalSource(Source):
    """Keeps a shard running for each port. Port 0 is any free one, and another at each restart."""

    def __init__(
        self,
        name: str,
        variables: Mapping[str, str],
        token: str | None,
        ports: Sequence[int],
        host: str = "127.0.0.1",
        script: Script | None = None,
    ) -> None:
        require_unix("a local shard")
        super().__init__(name, token)
        self.is_local = True
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ENVSHARD_")}
        inherited[compiled.VARIABLE] = os.environ.get(compiled.VARIABLE, "")
        self._environ = {**_ONE_THREAD, **inherited, **variables, "ENVSHARD_TOKEN": token or ""}
        self._environ |= trainer_state.path_variables()
        if variables.get("ENVSHARD_SNAPSHOTS") != "never":
            self._environ[snapshot_key.VARIABLE] = snapshot_key.local_key()
        self._host, self.ports = host, ports
        self._trial_lock = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `close`)
        self._sent, self._template = None, None
        if script and script.context == "fork":
            self._template = Template(script.env, script.kwargs)
        elif script:
            self._sent = trainer_state.Sent(script.env, script.kwargs)
        has_one_each = sys.platform == "linux" and len(ports) == _cpu_count()
        self._cpus = sorted(os.sched_getaffinity(0)) if has_one_each else [None] * len(ports)
        self._lock = threading.Lock()
        self._last_ports: dict[int, int] = {}
        self._keeps_ports = False
        self._running: dict[int, tuple[Endpoint, subprocess.Popen[bytes], socket.socket]] = {}

    @classmethod
    def of(
        cls,
        env: EnvName,
        shards: int | None,
        kwargs: dict[str, Any] | None,
        context: str,
        settings: EnvSettings,
    ) -> "LocalSource":
        shards = _cpu_count() if shards is None else shards
        if not isinstance(shards, int) or shards < 1:
            raise ValueError(f"shards must be an integer of 1 or more, not {shards!r}")
        if context not in ("spawn", "fork"):
            raise ValueError(f"context must be spawn or fork, not {context!r}")
        if not (isinstance(env, str) or callable(env)):
            raise TypeError(f"env must be an id or a callable that makes one, not {env!r}")
        if not isinstance(kwargs, dict | None):
            raise TypeError(f"kwargs must be a dict, not {kwargs!r}")
        name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        variables = settings.variables() | {"ENVSHARD_ENV": name, "ENVSHARD_LOG_LEVEL": "error"}
        variables["ENVSHARD_CLIENT_KWARGS"] = "*"
        # No shard can import the trainer's script, so its hash is passed on.
        if callable(env) and sources.module_of(env) in sources.SCRIPT:
            variables["ENVSHARD_CODE"] = sources.of_package("__main__") or "interactive"
        script = Script(env, kwargs or {}, context)
        return cls(name, variables, secrets.token_urlsafe(32), [0] * shards, script=script)

    def start(self, publish: Publish, fail: Fail) -> None:
        listeners: list[socket.socket] = []
        try:
            for port in self.ports:
                listeners.append(listen(self._host, port))
        except OSError:
            for listener in listeners:
                listener.close()
            raise
        for index, listener in enumerate(listeners):
            self._last_ports[index] = listener.getsockname()[1]
            arguments = index, listener, publish, fail
            threading.Thread(target=self._keep, args=arguments, daemon=True).start()

    def address(self) -> tuple[str, str | None]:
        """From now on, a shard that restarts keeps its port."""
        with self._lock:
            self._keeps_ports = True
            urls = [http_url(self._host, port) for _, port in sorted(self._last_ports.items())]
        return ",".join(urls), self.token

    def probe(self, endpoint: Endpoint) -> Health:
        return self.read_health(endpoint)  # No proxy or balancer is in between.

    def dial(self, endpoint: Endpoint) -> socket.socket:
        """Uses a socket pair, which is quicker than TCP. The shard's end goes over the lifeline."""
        with self._lock:
            lifelines = [each[2] for each in self._running.values() if each[0] == endpoint]
        if not lifelines:
            raise ConnectionRefusedError("it has ended")
        ours, theirs = map(close_in_forks, socket.socketpair())
        with theirs, ExitStack() as unless_sent:
            unless_sent.enter_context(ours)
            for each in (ours, theirs):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [theirs.fileno()])
            lifelines[0].sendmsg([b"!"], [rights], NO_SIGNAL)  # `send_fds` drops its flags.
            unless_sent.pop_all()
        return ours

    def close(self) -> None:
        with self._lock:
            super().close()
            running = list(self._running.values())
        for _, _, lifeline in running:
            with suppress(OSError):
                lifeline.shutdown(socket.SHUT_WR)
        for _, process, _ in running:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._trial_lock.close()
        if self._template:
            self._template.close()

    def _keep(
        self, index: int, listener: socket.socket | None, publish: Publish, fail: Fail
    ) -> None:
        while True:
            try:
                port = self._last_ports[index] if self._keeps_ports else self.ports[index]
                error = self._run(index, listener or listen(self._host, port), publish)
            except OSError as cause:
                error = EnvError(f"cannot start a shard: {cause}")
            listener = None
            if error:
                fail(error)
            if self.closed.wait(1 if error else 0):
                return
            log.warning("restarting local-%d%s", index, f": {error}" if error else "")

    def _run(self, index: int, listener: socket.socket, publish: Publish) -> EnvError | None:
        """Run one shard until it ends. Returns why it could not start, if that is what ended it."""
        # The lifeline: the shard exits when this socket closes, however this process ends.
        lifeline, theirs = map(close_in_forks, socket.socketpair())
        for each in (lifeline, theirs):
            each.setblocking(True)  # Whatever default timeout the trainer has set.
        with lifeline:
            with self._lock, listener, theirs, tempfile.TemporaryFile() as factory:
                if self.closed.is_set():
                    return None
                host, self._last_ports[index] = listener.getsockname()[:2]
                url = http_url(host, self._last_ports[index])
                endpoint = Endpoint(
                    secrets.token_hex(8), f"local-{index}", url, cpu=self._cpus[index]
                )
                process = self._spawn(index, listener, theirs, factory)
                self._running[index] = endpoint, process, lifeline
                publish([each[0] for each in self._running.values()])
            with lifeline.makefile("rb") as stream:
                last_words = stream.read()
        code = process.wait()
        with self._lock:
            del self._running[index]
            publish([each[0] for each in self._running.values()])
        if last_words:
            return StartFailure(*json.loads(last_words)).error(endpoint.name)
        return EnvError(f"{endpoint.name} exited with code {code}") if code > 0 else None

    def _spawn(
        self, index: int, listener: socket.socket, lifeline: socket.socket, factory: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        fds = {"ENVSHARD_LISTEN_FD": listener.fileno(), "ENVSHARD_PARENT_FD": lifeline.fileno()}
        if len(self.ports) > 1:
            fds["ENVSHARD_TRIAL_FD"] = self._trial_lock.fileno()
        if self._template:
            fds["ENVSHARD_TEMPLATE_FD"] = self._template.requests.fileno()
        if self._sent:
            factory.write(self._sent.data)
            factory.flush()
            fds["ENVSHARD_FACTORY_FD"] = factory.fileno()
        shared = self._sent.fds if self._sent else []
        variables = {name: str(fd) for name, fd in fds.items()}
        variables["ENVSHARD_SHARED_FDS"] = ",".join(map(str, shared))
        if self._cpus[index] is not None:
            variables["ENVSHARD_CPU"] = str(index)
        return subprocess.Popen(
            [sys.executable, "-m", "envpod", "serve"],
            env={**self._environ, **variables, "ENVSHARD_NAME": f"local-{index}"},
            stdin=subprocess.DEVNULL,
            pass_fds=[*fds.values(), *shared],
            start_new_session=True,  # Ctrl-C is for the trainer to handle.
        )


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
