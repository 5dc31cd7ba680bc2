"""Isolates the commands that a model writes. docs/sandboxes.md is its manual."""

from envshard.errors import SandboxError
from envshard.sandbox.box import Result, Sandbox
from envshard.sandbox.terminal import Terminal

__all__ = ["Result", "Sandbox", "SandboxError", "Terminal"]
