"""Recordings: what a pool's episodes saw and did. Any step of one can be opened as a live env."""

from envshard.recording.read.episodes import RecordedEpisode
from envshard.recording.read.folder import Recording, open
from envshard.recording.settings import Record

__all__ = ["Record", "RecordedEpisode", "Recording", "open"]
