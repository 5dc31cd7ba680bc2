"""A ready-made env: a task in a sandbox, one tool, and tests that give the reward."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import msgspec

from envshard.errors import LoseEpisode, SandboxError, UsageError
from envshard.sandbox import archives, box, scoring, spec, task
from envshard.sandbox.box import Sandbox

_TIME_IS_UP = "[the time for this task is up]"


class Terminal:
    calls_overlap = True  # So a shard gives each instance a thread by default.
    _spent = 0.0  # The seconds that the agent's commands have taken.

    def __init__(self, **defaults: Any) -> None:
        """Takes the same options as `reset`, as defaults for every episode."""
        self._defaults = task.read_options(defaults)
        self._options: dict[str, Any] = {}
        self._sandbox: Sandbox | None = None
        self._reward: float | None = None
        self.test_output = ""

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise UsageError("the terminal has not been reset")
        return self._sandbox

    def reset(self, prompt: Any = None, seed: Any = None, **row: Any) -> str | None:
        """Returns the instruction. A row that has `options` may have any other columns."""
        self.close()
        given = row["options"] if row.get("options") is not None else row
        options = self._defaults | task.read_options(given)
        asked = task.as_task(options)
        self._options = options | {"files": {}}  # Or each snapshot would hold the files twice.
        self._reward, self.test_output, self._spent = None, "", 0.0
        with _shard_faults():
            if asked.verifier:
                if not (asked.tests or asked.verifier.image):
                    raise ValueError("a verifier needs tests, or an image that has them")
                task.check_verifier(asked.verifier)
            self._sandbox = task.start(asked, asked.healthcheck)
            machine = box.machine_of(self._sandbox)
            if asked.files:
                machine.keep(msgspec.msgpack.encode(asked.files))
            if asked.agent_network is not None:
                machine.set_network(asked.agent_network)
        said = [prompt] if isinstance(prompt, str) else [each["content"] for each in prompt or ()]
        return None if asked.instruction in said else str(asked.instruction)

    def bash(self, command: str) -> str:
        """Run a command in a new bash shell. Files and background processes stay.

        Args:
            command: The command line.

        Returns:
            What it printed, and its exit code unless that is 0.
        """
        asked, self._reward = task.as_task(self._options), None
        seconds, left = asked.command_timeout, (asked.agent_timeout or float("inf")) - self._spent
        if left <= 0:
            return _TIME_IS_UP
        began = time.monotonic()
        with _shard_faults():
            result = box.run(self.sandbox, command, min(seconds, left), is_merged=True)
        if asked.agent_timeout:
            self._spent += time.monotonic() - began
        printed = result.stdout
        if result.exceeded == "timeout":
            note = _TIME_IS_UP if left <= seconds else f"[ended after {seconds:g} s]"
        elif result.exceeded:
            note = f"[ended: it passed the {result.exceeded} limit]"
        else:
            note = f"[exit code {result.exit_code}]" if result.exit_code else ""
        return printed + ("\n" if note and printed and printed[-1] != "\n" else "") + note

    def get_reward(self) -> float | None:
        """None for a task with no tests."""
        asked = task.as_task(self._options)
        if self._reward is None and (asked.tests or asked.verifier):
            with _shard_faults():
                run = scoring.score(self.sandbox, asked)
            self._reward, self.test_output = run.reward, run.output
        return self._reward

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    # For `episode.call`. A method without a docstring is not shown to the model as a tool.

    def execute(
        self, command: str, timeout: float, user: str | int | None = None
    ) -> dict[str, Any]:
        self._reward = None
        with _shard_faults():
            return asdict(self.sandbox.run(command, timeout, max_output=2**24, user=user))

    def upload(self, files: archives.Files, folder: str = "") -> None:
        self._reward = None
        with _shard_faults():
            self.sandbox.add(files, folder)

    def download(self, path: str, is_folder: bool = False) -> bytes:
        with _shard_faults():
            return self.sandbox.pack(path) if is_folder else self.sandbox.read(path)

    # For `harbor run`, which brings the phases and the tests itself.

    def set_network(self, network: spec.Network) -> None:
        spec.check_network("network", network)
        box.machine_of(self.sandbox).set_network(network)

    def verify(self, options: dict[str, Any]) -> dict[str, Any]:
        asked = task.as_task(self._options | task.read_options(options))
        with _shard_faults():
            run = scoring.score(self.sandbox, asked, with_logs=True)
        self._reward, self.test_output = run.reward, run.output
        return {"reward": run.reward, "output": run.output, "logs": run.logs}


@contextmanager
def _shard_faults() -> Iterator[None]:
    """Turns a shard's fault into a lost episode, so the model neither sees nor is scored for it."""
    try:
        yield
    except SandboxError as error:
        raise LoseEpisode(str(error), "shard") from error
