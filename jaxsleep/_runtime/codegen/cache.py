"""Caches machine code on disk. An entry that is not exactly what this user wrote for its key is a miss.

A failure to read or write only costs a compilation.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

MOST_BYTES = 512 * 2**20
_SUFFIX = ".code"


def folder() -> Path:
    """Returns this user's private cache folder, even under a `JAXSLEEP_CACHE_DIR` that several users share."""
    chosen = os.environ.get("JAXSLEEP_CACHE_DIR") or platformdirs.user_cache_dir("jaxsleep")
    return Path(os.path.expanduser(chosen)) / f"user-{os.geteuid()}"


def _require_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("others could have written it")


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> bytes | None:
    """Returns an entry, or `None` if it is missing, corrupt or writable by others."""
    with contextlib.suppress(OSError):
        _require_private(folder().lstat())
        with open(os.open(folder() / (key + _SUFFIX), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            _require_private(os.fstat(file.fileno()))
            checksum, content = file.read(32), file.read(MOST_BYTES)
            if content and checksum == _checksum(key, content):
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
                return content
    return None


def write(key: str, content: bytes) -> None:
    """Writes an entry atomically, so processes that write the same key do no harm."""
    with contextlib.suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        _require_private(folder().lstat())
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=folder())
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.replace(temporary, folder() / (key + _SUFFIX))


def _entries() -> Iterator[tuple[float, int, Path]]:
    for path in folder().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # another process may have removed it
            status = path.lstat()
            yield status.st_mtime, status.st_size, path


def trim() -> None:
    """Evicts the least recently used entries until the rest fit in `MOST_BYTES`."""
    with contextlib.suppress(OSError):
        _require_private(folder().lstat())
        total = 0
        for _, size, path in sorted(_entries(), reverse=True):
            if (total := total + size) > MOST_BYTES:
                path.unlink(missing_ok=True)
