"""TextArena's observations hold the whole game so far, and a conversation needs what is new."""

from typing import Any

from envshard.adapters.content import Content
from envshard.adapters.libraries.base import Info, Library
from envshard.formats import NEW_TEXT


class TextArena(Library):
    def reply(self, observation: Any, info: Info) -> Content:
        return str(info[NEW_TEXT])
