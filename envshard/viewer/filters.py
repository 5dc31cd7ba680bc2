"""What a reader asks for, as the query of a URL has it."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

import msgspec

from envshard.formats import recordings as stored

ENDINGS = "finished", *filter(None, stored.ENDINGS), "running"
SORTS = "started", "total_reward", "length", "name", "episodes", "losses", "equal", "spread"


class Filter(msgspec.Struct, frozen=True):
    env: str | None = None
    task: str | None = None
    ending: str | None = None
    code: str | None = None
    shard: str | None = None
    min_return: float | None = None
    max_return: float | None = None
    steps: str | None = None
    since: float | None = None
    until: float | None = None


class Query:
    """A field that cannot be parsed counts as empty, and `problems` says why."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = {name: text for name, text in given.items() if text.strip()}
        self.problems: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for name, text in self.given.items():
            try:
                fields[name] = _READERS.get(name, str)(text if name == "task" else text.strip())
            except ValueError as error:
                self.problems[name] = str(error)
        self.filter = Filter(*map(fields.get, Filter.__struct_fields__))
        self.sort: str | None = fields.get("sort")
        self.order: str | None = fields.get("order")
        self.page: int = fields.get("page") or 1
        self.step: int | None = fields.get("step")

    def link(self, **changes: Any) -> str:
        """This query with the changes. It leads to the first page, unless they name another."""
        return _as_query(self.given | {"page": None} | changes)

    def filter_link(self, **changes: Any) -> str:
        """Only the filter's fields, with the changes: for another view of the same episodes."""
        return _as_query(
            {name: self.given.get(name) for name in Filter.__struct_fields__} | changes
        )


def _as_query(fields: Mapping[str, Any]) -> str:
    return "?" + urlencode({name: each for name, each in fields.items() if each is not None})


def _number(text: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"Write {text.replace(',', '')} or {text.replace(',', '.')}.")
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError("This takes a number, such as 0.5.")
    return number


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text := text.replace(",", "")):
        raise ValueError("This takes a whole number.")
    return int(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise ValueError(f"This takes one of {', '.join(choices)}.")
        return text

    return read


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["min_return", "max_return", "since", "until"], _number),
    **dict.fromkeys(["page", "step"], _count),
    "ending": _one_of(*ENDINGS),
    "steps": _one_of("yes", "no"),
    "sort": _one_of(*SORTS),
    "order": _one_of("asc", "desc"),
}
