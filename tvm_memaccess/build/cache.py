"""A cache on disk for what compiling a model makes. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import time
import uuid
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..core.errors import MemaccessError, warn

_FOLDER, _MEGABYTES = "TVM_MEMACCESS_CACHE", "TVM_MEMACCESS_CACHE_MB"
_SEAL, _KEY_LENGTH = "seal", 64
_ABANDONED_SECONDS = 3600  # A file that is still unfinished after this was left by a killed writer.


def folder() -> Path | None:
    """None if the cache is turned off."""
    if (given := os.environ.get(_FOLDER, "")).strip().lower() in ("off", "0", "false", "no"):
        return None
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tvm-memaccess")
    return Path(os.path.expanduser(given or usual))


def most_bytes() -> int:
    if not (given := os.environ.get(_MEGABYTES, "1024").strip()).isdecimal():
        raise MemaccessError(f"{_MEGABYTES}={given!r} must be a whole number of megabytes, such as 1024.")
    return int(given) << 20


def digest(parts: Iterable[str | bytes]) -> str:
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


@functools.cache
def our_source() -> str:
    return digest(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def read(where: Path, key: str) -> dict[str, bytes] | None:
    """An entry's parts. They and their names have a checksum, so a damaged entry counts as none."""
    path = where / f"{key}.zip"
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as entry:
            if not _is_private(where.stat()) or not _is_private(os.fstat(file.fileno())):
                return None
            parts = {name: entry.read(name) for name in entry.namelist()}
    except Exception:  # Damage shows as errors of many kinds.
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return parts if parts.pop(_SEAL, None) == _seal(key, parts) else None


def write(where: Path, key: str, parts: Mapping[str, bytes]) -> None:
    """Stores an entry whole or not at all, and then drops the least recently used ones until the rest fit."""
    room, scratch = most_bytes(), where / f"{key}.{uuid.uuid4().hex}.part"
    with contextlib.suppress(OSError):
        where.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(where.stat()):
            warn(
                f"The disk cache is not used, since others can write to {where}, and its entries are code. "
                f"Set {_FOLDER} to a folder that only you can write to, or to off."
            )
            return
        try:
            scratch.touch(0o600)
            with zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as entry:
                for name, data in {**parts, _SEAL: _seal(key, parts)}.items():
                    entry.writestr(name, data)
            if scratch.stat().st_size <= room:
                scratch.replace(where / f"{key}.zip")
        finally:
            scratch.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        _trim(where, room)


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user, and root, can write to the file or the folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _seal(key: str, parts: Mapping[str, bytes]) -> bytes:
    return digest([key, *parts, *parts.values()]).encode()


def _trim(where: Path, room: int) -> None:
    """Touches only files with our names, since the folder may be the user's own."""
    entries = []
    for path in where.glob("[0-9a-f]" * _KEY_LENGTH + ".*"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            status = path.stat()
            if path.suffix == ".zip":
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)
