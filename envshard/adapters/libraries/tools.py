"""An env that is a class in TRL's style, whose methods are its tools."""

from typing import Any

from envshard.adapters.content import Content, to_text
from envshard.adapters.libraries.base import Info, Library, Message


class Tools(Library):
    draws_its_own_start = True


class Terminal(Tools):
    def opening(self, observation: Any, info: Info, prompt: list[Message]) -> Content:
        """A task's row has the instruction as its prompt already."""
        said = (to_text(each.get("content")) for each in prompt)
        return "" if observation is None or observation in said else str(observation)
