"""The cache on disk: a file for each value. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import stat
import time
import uuid
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import MemaccessError, warn

_FOLDER = "TVM_MEMACCESS_CACHE"
_MEGABYTES = "TVM_MEMACCESS_CACHE_MB"
_DIGEST_LENGTH = 64
_ABANDONED_SECONDS = 3600  # A file that is still unfinished after this was left by a killed writer.


def digest(parts: Iterable[str | bytes]) -> str:
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


@dataclass(frozen=True)
class Cache:
    folder: Path
    most_bytes: int

    @staticmethod
    def configured() -> Cache | None:
        """The cache that the environment names. None if it is turned off, or if others can write to it."""
        if (given := os.environ.get(_FOLDER, "")).strip().lower() in ("off", "0", "false", "no"):
            return None
        if not (megabytes := os.environ.get(_MEGABYTES, "1024").strip()).isdecimal():
            raise MemaccessError(
                f"{_MEGABYTES}={megabytes!r} must be a whole number of megabytes, such as 1024."
            )
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tvm-memaccess")
        folder = Path(os.path.expanduser(given or usual))
        if os.path.exists(folder) and not _is_private(folder.stat()):
            warn(
                f"The disk cache is not used, since others can write to {folder}, and its entries are code. "
                f"Set {_FOLDER} to a folder that only you can write to, or to off."
            )
            return None
        return Cache(folder, int(megabytes) << 20) if int(megabytes) else None

    def read(self, key: str) -> Any:
        """The value, or None. An entry starts with a checksum of its key and its data."""
        path = self.folder / f"{key}.entry"
        with contextlib.suppress(Exception), path.open("rb") as file:
            checksum = file.read(_DIGEST_LENGTH)
            data = file.read()
            if _is_private(os.fstat(file.fileno())) and checksum == digest([key, data]).encode():
                with contextlib.suppress(OSError):
                    os.utime(path)
                return pickle.loads(zlib.decompress(data))
        return None

    def write(self, key: str, value: object) -> None:
        """Stores the value whole or not at all. It may hold an object that TVM cannot serialise."""
        scratch = self.folder / f"{key}.{uuid.uuid4().hex}.part"
        with contextlib.suppress(Exception):
            data = zlib.compress(pickle.dumps(value), 1)
            if len(data) > self.most_bytes:
                return
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                scratch.touch(0o600)
                scratch.write_bytes(digest([key, data]).encode() + data)
                scratch.replace(self.folder / f"{key}.entry")
            finally:
                scratch.unlink(missing_ok=True)

    def trim(self) -> None:
        """Drops the least recently used entries until the rest fit. The folder's other files stay."""
        entries = []
        for path in self.folder.glob("[0-9a-f]" * _DIGEST_LENGTH + ".*"):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                if path.suffix == ".entry":
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        room = self.most_bytes
        for _, size, path in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user, and root, can write to the file or the folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
