"""What an env or a model wrote, as HTML that shows it and does nothing else."""

import re
from itertools import takewhile
from operator import eq

from markupsafe import Markup, escape
from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text

_CHARACTERS = 100_000
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLORED = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def plain(text: str) -> str:
    """A character that would hide or reverse text is spelled out."""
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def terminal(text: str) -> Markup:
    """Terminal output, with its colours. Overwritten lines, as of a progress bar, stay."""
    if (excess := len(text) - _CHARACTERS) > 0:
        half = _CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} characters are not shown]\n{text[-half:]}"
    text = re.sub("\r+\n?", "\n", text)
    if not _COLORED.search(text):
        return escape(plain(text))
    styled, pieces, at = Text.from_ansi(text), [], 0
    for start, end, style in styled.spans:
        pieces.append(escape(plain(styled.plain[at:start])))
        words, at = plain(styled.plain[start:end]), end
        pieces.append(Markup('<span class="{}">{}</span>').format(_classes(style), words))
    return Markup("").join([*pieces, plain(styled.plain[at:])])


def marked(text: str, other: str | None) -> Markup:
    """Highlights the words in which `text` differs from `other`."""
    if other is None or text == other or len(text) > _CHARACTERS or re.search("[\x1b\r]", text):
        return terminal(text)
    own, others = (re.split(r"(\W)", each) for each in (text, other))
    start = _count_equal(own, others)
    stop = len(own) - _count_equal(own[start:][::-1], others[start:][::-1])
    parts = (plain("".join(each)) for each in (own[:start], own[start:stop], own[stop:]))
    return Markup("{}<mark>{}</mark>{}").format(*parts)


def _count_equal(one: list[str], other: list[str]) -> int:
    """The length of the two lists' common prefix."""
    return sum(takewhile(bool, map(eq, one, other)))


def _classes(style: Style | str) -> str:
    """Eight colours, which the stylesheet makes readable on light and on dark."""
    if isinstance(style, str):
        return ""
    color = style.color and style.color.downgrade(ColorSystem.STANDARD).number
    return ("bold " if style.bold else "") + ("" if color is None else f"ansi{color % 8}")
