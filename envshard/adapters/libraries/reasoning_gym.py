"""reasoning-gym asks one question."""

from typing import Any

from envshard.adapters.content import Content, to_text
from envshard.adapters.libraries.base import Info, Library, Message
from envshard.formats import ANY_QUESTION


class ReasoningGym(Library):
    def options(self, options: Any) -> Any:
        """Arrow fills a column that only some rows have with None."""
        given = {name: value for name, value in (options or {}).items() if value is not None}
        return given | {ANY_QUESTION: True}

    def opening(self, observation: Any, info: Info, prompt: list[Message]) -> Content:
        """A dataset that was made with reasoning-gym has the question in its prompt already."""
        return "" if observation.strip() in to_text(prompt) else str(observation)
