import threading
from pathlib import Path

from envshard import processes
from tests.support.shards import wait_until


def test_a_dead_workers_full_folder_is_removed_while_its_supervisor_goes_on(monkeypatch):
    folder, has_returned, remove = processes.Folder(), threading.Event(), processes.remove
    Path(folder.path, "large").touch()
    monkeypatch.setattr(processes, "remove", lambda path: has_returned.wait(30) and remove(path))
    folder.remove()
    has_returned.set()
    wait_until(lambda: not Path(folder.path).exists())
