"""The default: the model sees the env's observations, and nothing else."""

from collections.abc import Mapping
from typing import Any, ClassVar

from envshard.adapters.content import Content, is_conversation, to_content

Message = dict[str, Any]
Info = Mapping[str, Any]


class Library:
    """An instance serves one episode, so it may remember what it has shown."""

    # With `seeds="fresh"`, no seed is made up for such an env, since its `reset` would get it.
    draws_its_own_start: ClassVar[bool] = False
    # Whether a first observation that is a conversation takes the place of the row's prompt.
    replaces_the_prompt: ClassVar[bool] = False

    def options(self, options: Any) -> Any:
        """The reset's options, given the row's."""
        return options

    def opening(self, observation: Any, info: Info, prompt: list[Message]) -> Content:
        """What follows the row's prompt. Messages that repeat the prompt are left out."""
        if is_conversation(observation):
            return to_content([each for each in observation if each not in prompt])
        return self.reply(observation, info)

    def reply(self, observation: Any, info: Info) -> Content:
        return to_content(observation)
