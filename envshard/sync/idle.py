"""While the trainer is elsewhere, a thread resumes dropped streams and leaves draining shards."""

import select
import threading
import time
from typing import Any

from envshard.net.stream import IS_UNIX

_IDLE_SECONDS = 0.1


class IdleThread(threading.Thread):
    def __init__(self, session: Any) -> None:
        super().__init__(name="envshard-idle", daemon=True)
        self.is_abandoned = False
        self._session = session

    def run(self) -> None:
        session, driver, seen = self._session, self._session.driver, -1
        del self._session
        if readable := IS_UNIX and select.poll():
            readable.register(driver.poller.fileno(), select.POLLIN)
        while not (driver.closed or self.is_abandoned):
            if seen != session.uses or session.is_polling:
                seen = session.uses
                time.sleep(_IDLE_SECONDS)
                continue
            session.tend()
            if readable:
                readable.poll(1000 * _IDLE_SECONDS)
            else:
                time.sleep(_IDLE_SECONDS)
        session.close()
