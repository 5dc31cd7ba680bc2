"""How values, checkpoints and recordings are written as bytes. Every later release reads them."""

from typing import Annotated

import msgspec

from envshard.errors import ProtocolError

RELEASE = "0.5.0"
OPENENV_SESSION = {"envshard_openenv_session": True}  # Options of a session's first reset.
CONTAINS = "envshard.contains"  # The name of a call that asks the action space about a value.
OBSERVATION = "envshard.observation"  # The name of a call for the latest observation.
PICTURE = "envshard.picture"  # The name of a call that renders, whatever the `render_mode`.
BY_ROW = "envshard.by_row"  # The key of a list with a value for each row of a native vector env.

# Keys of an info: why a tool failed, what a TextArena player has not seen yet, each agent's reward.
TOOL_ERROR, NEW_TEXT, REWARDS = "envshard_tool_error", "envshard_new_text", "envshard_rewards"
ANY_QUESTION = "envshard_any_question"  # An option: a seed may lie past the dataset's default size.

MAX_MESSAGE_BYTES = 256 * 2**20
MAX_DEPTH = 64

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def check_size(size: int, what: str, error: type[Exception] = ProtocolError) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise error(f"{what} of {size} bytes is over the message limit of 256 MiB")


def is_served(attribute: str) -> bool:
    """Whether clients may reach an attribute: a public one, or the one that wrappers ask for."""
    return not attribute.startswith("_") or attribute == "_max_episode_steps"


def episode_id(slot_name: str, begun: int) -> str:
    """The id of a slot's latest episode, after `begun` episodes. Clients and shards both count."""
    return slot_name if begun <= 1 else f"{slot_name}-{begun}"
