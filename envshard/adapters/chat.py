"""Translates between a language model and any env.

A dataset row becomes a seed and options, an observation becomes messages, and the model's text
becomes actions. The LLM trainers' adapters share this module. It does no I/O.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envshard import EnvInfo, InvalidAction
from envshard.adapters import libraries
from envshard.adapters.content import (
    Content,
    are_blocks,
    is_conversation,
    join,
    to_content,
    with_images,
)
from envshard.adapters.libraries.base import Info, Message
from envshard.adapters.rules import Rules, lowest_return, note_return
from envshard.errors import EpisodeError

_DEFAULT_RULES = Rules()
_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_JSON_START = re.compile(r"[-\d\[{]")
_TOOLS = """\
You can call these tools:
{}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>. \
A reply without a call ends the task."""


class Chat:
    """One episode, as a model sees it."""

    def __init__(
        self,
        env: EnvInfo,
        row: Mapping[str, Any],
        rules: Rules = _DEFAULT_RULES,
        columns: Mapping[str, Any] | None = None,
        group: object = None,
    ) -> None:
        """`row` must be the same for each member of a group.

        `columns` is the row as the dataset has it, if the trainer has changed the row's form.
        `group` identifies the episode's group, if the trainer reveals it.
        """
        self._env, self._prompt = env, [dict(each) for each in _as_list(row.get("prompt"))]
        self._library, self._rules = libraries.for_an_episode(env), rules
        self.seed = rules.seed_for(row, group)
        if self.seed is None and not self._library.draws_its_own_start:
            self.seed = secrets.randbits(31)
        options = row.get("options")
        self.options = self._library.options(
            dict(columns or row) if options is None and env.takes_rows else options
        )
        self.total_reward = 0.0
        self._player: Any = None

    @property
    def is_scored_at_the_end(self) -> bool:
        """Whether the reward comes from `call("get_reward")`."""
        return bool(self._env.details.get("has_reward"))

    @property
    def action_format(self) -> str | None:
        """Tells the model how to write an action. None if any text will do."""
        if (schema := self._action_schema()) and not _lone_text_field(schema):
            return f"Act with a JSON object of this schema: {json.dumps(schema)}"
        if self._env.is_parallel:
            return f"Act with a JSON object that has an action for each of {self._env.agents}."
        if _holds_numbers(self._env.action_space):
            return f"Act with JSON for a member of {self._env.action_space}."
        return None

    def opening(self, observation: Any, info: Info) -> Content:
        """What follows the row's prompt."""
        self._player = info.get("player")
        return self._library.opening(observation, info, self._prompt)

    def first_messages(self, observation: Any, info: Info) -> list[Message]:
        """For a trainer that leaves tools to us: the prompt, the opening, and how to act."""
        tools = "\n".join(json.dumps(tool["function"]) for tool in self._env.tools)
        how = _TOOLS.format(tools) if tools else self.action_format or ""
        if is_conversation(observation) and observation:
            own, added = _messages(observation), join([how])
            kept = [] if self._library.replaces_the_prompt else self._prompt
            messages = [*(each for each in kept if each not in own), *own]
        else:
            messages, added = [*self._prompt], join([self.opening(observation, info), how])
        if added and messages and messages[-1].get("role") == "user":
            last = messages.pop()
            messages.append(last | {"content": join([last["content"], added])})
        elif added:
            messages.append({"role": "user", "content": added})
        return messages

    def actions(self, text: str) -> list[Any]:
        """The actions in a model's output. With tools, an empty list means the model is done.

        Raises InvalidAction, with a message to show to the model.
        """
        if not self._env.tools:
            return [self.action(text)]
        calls = [_last_json(found) for found in _TOOL_CALL.findall(text)]
        if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
            raise InvalidAction('a tool call is {"name": NAME, "arguments": {...}}')
        return [{"tool": call["name"], "arguments": call.get("arguments") or {}} for call in calls]

    def action(self, text: str) -> Any:
        """The action in a model's output, for an env without tools."""
        if field := _lone_text_field(self._action_schema()):
            return {field: text}
        if not self.action_format:
            return text
        value, space = _last_json(text), self._env.action_space
        if value is not None and not _holds_numbers(space):
            return value
        try:
            if value is not None and space.contains(member := _member(space, value)):
                return member
        except (TypeError, ValueError, LookupError, OverflowError):
            pass
        raise InvalidAction(self.action_format)

    def show(self, observation: Any, info: Info) -> Content:
        """What the model sees of a step."""
        return self._library.reply(observation, info)

    def reply(self, observation: Any, info: Info) -> list[Message]:
        """`show`, as messages."""
        if is_conversation(observation):
            return _messages(observation)
        return self._as_reply(self.show(observation, info))

    def refusal(self, error: InvalidAction) -> list[Message]:
        return self._as_reply(to_content({"error": error.reason}))

    def score_fault(self, error: EpisodeError) -> None:
        """Makes `fault_reward` the episode's whole reward, or raises if it does not apply."""
        reward = self._rules.reward_for_a_fault([lowest_return(self._env.id), self.total_reward])
        if reward is None or not self._rules.scores(error):
            raise error
        self.total_reward = reward

    def finish(self) -> None:
        """Call once the episode has its whole reward."""
        note_return(self._env.id, self.total_reward)

    def add_reward(self, reward: Any) -> float:
        """Several agents' rewards are summed. With turns, only the first player's counts."""
        if isinstance(reward, Mapping):
            is_turns = self._player is not None
            reward = reward.get(self._player, 0) if is_turns else sum(reward.values())
        number = 0.0 if reward is None else float(np.sum(reward))
        self.total_reward += number
        return number

    def _as_reply(self, content: Content) -> list[Message]:
        if self._env.tools:
            content = join(["<tool_response>\n", content, "\n</tool_response>"], "")
        return [{"role": "user", "content": content}]

    def _action_schema(self) -> dict[str, Any] | None:
        own = self._env.details.get("openenv")
        return own["schema"]["action"] if own and not self._env.tools else None


def _messages(conversation: list[Message]) -> list[Message]:
    return [
        {**each, "content": with_images(each["content"])}
        if are_blocks(each["content"])
        else {**each}
        for each in conversation
    ]


def _as_list(prompt: Any) -> Sequence[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [] if prompt is None else list(prompt)


def _lone_text_field(schema: dict[str, Any] | None) -> str | None:
    match (schema or {}).get("required"):
        case [str(name)] if schema and schema["properties"][name].get("type") == "string":
            return name
    return None


def _holds_numbers(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return True
    return space.shape is not None


def _member(space: Any, value: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _member(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_member(*pair) for pair in zip(space, value, strict=True))
    if space.shape is None:
        return value
    if np.asarray(value).dtype.kind == "f" and space.dtype.kind != "f":
        raise TypeError("1.5 must not pass for the choice 1")
    return np.array(value, space.dtype)[()]


def _last_json(text: str) -> Any:
    """A model thinks first, so its answer is the last number, list or object that it writes."""
    decoder, found, at = json.JSONDecoder(), None, 0
    while start := _JSON_START.search(text, at):
        try:
            found, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            at = start.end()
    return found
