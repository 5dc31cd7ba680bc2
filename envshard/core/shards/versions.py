"""Chooses shards while their code is changing, so that a run stays on one version of the env."""

from collections.abc import Iterable

from envshard.core.shards.link import Link
from envshard.errors import Unavailable
from envshard.formats.descriptions import Code


class Versions:
    def __init__(self, accepts_new_code: bool) -> None:
        self.code = Code()
        self.has_snapshots = False  # If so, a shard without snapshots is a last resort.
        self.refusal: Unavailable | None = None  # Set when only shards with other code are left.
        self._accepts_new_code = accepts_new_code
        self._last_warned: tuple[Code, Code] | None = None

    def choose(self, links: Iterable[Link]) -> list[Link]:
        """The shards on which slots may be opened now."""
        staying = [k for k in links if k.env and k.may_come_up and not k.draining]
        if staying and not any(self.code):
            self.code = staying[0].code
        own = [link for link in staying if link.code == self.code]
        self.refusal = None
        if staying and not own:
            newest = staying[-1].code
            if self._accepts_new_code:
                own = [link for link in staying if link.code == newest]
            else:
                self.refusal = Unavailable(_change(self.code, newest, _LAST_OPENED, _REFUSAL))
        if self.has_snapshots:
            own = [link for link in own if link.snapshots != "never"] or own
        return [link for link in own if link.usable]

    def adopt(self, link: Link) -> str | None:
        """Call after opening a slot on `link`. Returns a warning for the first slot on new code."""
        if link.code == self.code:
            return None
        before, self.code = self.code, link.code
        return _change(before, link.code, _LAST_OPENED, _WARNING)

    def check_checkpoint(self, code: Code) -> str | None:
        """Returns a warning, or raises Unavailable, if the checkpoint is of other code."""
        if code.matches(self.code):
            return None
        if not self._accepts_new_code:
            raise Unavailable(_change(code, self.code, "the checkpoint was saved", _REFUSAL))
        if (code, self.code) == self._last_warned:
            return None
        self._last_warned = code, self.code
        return _change(code, self.code, "the checkpoint was saved", _WARNING)


_LAST_OPENED = "this pool last opened a slot"
_WARNING = 'results from here on come from the new code (on_new_code="raise" would stop instead)'
_REFUSAL = 'pass on_new_code="warn" to go on with the new code'


def _change(before: Code, now: Code, event: str, consequence: str) -> str:
    old, new = before.names_beside(now)
    return f"the env's code was {old} when {event}, and the shards now have {new}; {consequence}"
