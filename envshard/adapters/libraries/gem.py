"""GEM shows `info["prefix"]`, all observations so far, and `info["suffix"]`, often the board."""

from typing import Any

from envshard.adapters.content import Content, join, to_content
from envshard.adapters.libraries.base import Info, Library


class Gem(Library):
    def __init__(self) -> None:
        self._shown: dict[str, Any] = {}

    def reply(self, observation: Any, info: Info) -> Content:
        if isinstance(text := to_content(observation), str):
            text = self._unwrapped(text, info)
        return join([self._if_new("prefix", info), text, self._if_new("suffix", info)], "\n")

    def _unwrapped(self, text: str, info: Info) -> str:
        """Strips the prefix, the suffix and the history that GEM's ObservationWrapper adds."""
        text = text.removeprefix(info.get("prefix", "")).removesuffix(info.get("suffix", ""))
        before, self._shown["text"] = self._shown.get("text", ""), text
        return text.removeprefix(before) if before.endswith("\n") and text != before else text

    def _if_new(self, key: str, info: Info) -> str:
        before, self._shown[key] = self._shown.get(key), info.get(key, "")
        return "" if self._shown[key] == before else str(self._shown[key])
