"""The folder of one push by disk, which a later push removes if its trainer was killed.

A trainer holds a lock on a file in its folder, and the system frees that lock however the trainer
ends. A folder without this file is not ours, whatever its name.
"""

import contextlib
import fcntl
import shutil
import socket
import tempfile
import time
from pathlib import Path

_PREFIX = "weights-"
_OWNER = ".trainer"  # it holds the host's name
# Some shared file systems keep locks to each host, so another host's folder must also be this idle.
FOREIGN_IDLE_SECONDS = 3600.0


def _remove(folder: Path) -> None:
    """Remove the owner's file last, so that a later push finishes an interrupted removal."""
    for path in folder.glob("*.safetensors"):
        path.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _OWNER).open("r+b") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_idle = time.time() - folder.stat().st_mtime > FOREIGN_IDLE_SECONDS
            if is_idle or owner.read() == socket.gethostname().encode():
                _remove(folder)


class PushFolder:
    def __init__(self, root: str | None) -> None:
        parent = Path(root or tempfile.gettempdir()).absolute()
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._owner = (self.path / _OWNER).open("wb", buffering=0)
        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is removed
            fcntl.flock(self._owner, fcntl.LOCK_EX)
        self._owner.write(socket.gethostname().encode())  # last, or it would look abandoned

    def remove(self) -> None:
        self._owner.close()  # first, since NFS keeps a folder that has an open file
        with contextlib.suppress(OSError):
            _remove(self.path)
