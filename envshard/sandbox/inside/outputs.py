"""Collects what one command writes to one of its outputs."""

import os
import time

from envshard.sandbox.inside import linux

_READ_BYTES = 2**16
_SLOWED_FROM = 2**26  # Reading slows down once this many bytes have been thrown away.


class Output:
    """Each command gets a new pipe, so that earlier commands' processes cannot write into it."""

    def __init__(self, most_bytes: int) -> None:
        self.fileno, self.other_end = os.pipe()
        if not linux.IS_GUEST:
            os.fchmod(self.other_end, 0o666)  # Any user may open it again, as /dev/stdout.
        os.set_blocking(self.fileno, False)
        self.left_out = 0
        self._half = most_bytes // 2
        self._kept = bytearray()

    def read(self) -> bool:
        """Returns False if nobody writes to it any more."""
        try:
            more = os.read(self.fileno, _READ_BYTES)
        except BlockingIOError:
            return True
        self._kept += more
        if (excess := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + excess]
            self.left_out += excess
        if self.left_out > _SLOWED_FROM:  # Endless output must not keep the shard busy.
            time.sleep(0.001)
        return bool(more)

    def read_the_rest(self) -> bool:
        """Reads as much as a pipe can hold. Returns whether some process still has it open."""
        return all(self.read() for _ in range(2**20 // _READ_BYTES + 1))

    def take(self) -> bytes:
        """Returns the start and the end of the output. Later output is thrown away."""
        kept, half, self._kept, self._half = self._kept, self._half, bytearray(), 0
        if self.left_out:
            kept[half:half] = f"\n[{self.left_out} bytes left out]\n".encode()
        return bytes(kept)

    def close(self) -> None:
        os.close(self.fileno)
