"""A simulator's episode as pictures: its own observations, or else what a replay renders."""

from collections.abc import Generator

from envshard.formats import PICTURE
from envshard.formats import recordings as stored
from envshard.recording import RecordedEpisode
from envshard.viewer import shown
from envshard.viewer.replaying import Replayer, repeat


class Frames:
    """Keeps the latest episode's frames, and replays only up to the frame that is asked for."""

    def __init__(self, replayer: Replayer | None) -> None:
        self._replayer, self._id = replayer, ("", 0)
        self._made: list[bytes] = []
        self._making: Generator[bytes, None, None] | None = None
        self._trouble: Exception | None = None

    def has_any(self, episode: RecordedEpisode) -> bool:
        return _has_own(episode) or self._replays(episode)

    def get(self, episode: RecordedEpisode, number: int) -> bytes:
        """The frame after `number` of the episode's own steps, as PNG."""
        if not (0 <= number <= episode.length and self.has_any(episode)):
            raise KeyError(f"the episode {episode.id} has no frame {number}")
        if _has_own(episode):
            turns = [episode.turns[0], *(turn for turn in episode.turns if turn.is_step)]
            return _as_png(turns[number].observation)
        if self._id != (episode.id, episode.length) or self._making is None:
            if self._making:
                self._making.close()
            self._id, self._made, self._trouble = (episode.id, episode.length), [], None
            self._making = self._replay(episode)
        while len(self._made) <= number:
            if self._trouble:
                raise self._trouble
            try:
                self._made.append(next(self._making))
            except Exception as error:
                self._trouble = error
        return self._made[number]

    def _replays(self, episode: RecordedEpisode) -> bool:
        """Whether a replay gives frames. A tool class is never replayed: it may do anything."""
        env = episode.file.header.env
        if not self._replayer or stored.tools_of(env) or episode.why_not_replayable():
            return False
        has_pictures = self._replayer.renders or episode.may_lack(episode.turns[0])
        return has_pictures and self._replayer.is_for(episode)

    def _replay(self, episode: RecordedEpisode) -> Generator[bytes, None, None]:
        assert self._replayer
        with self._replayer.opened(episode) as env:
            for recorded, now in repeat(env, episode):
                if recorded.is_step or recorded is episode.turns[0]:
                    is_own = shown.as_picture(now.observation) is not None
                    yield _as_png(now.observation if is_own else env.call(PICTURE))


def _has_own(episode: RecordedEpisode) -> bool:
    first = episode.turns[0].observation if episode.turns else None
    return shown.as_picture(first) is not None and not stored.tools_of(episode.file.header.env)


def _as_png(value: object) -> bytes:
    if (picture := shown.as_picture(value)) is None:
        raise ValueError("the env gave no picture")
    return shown.as_png(picture)
