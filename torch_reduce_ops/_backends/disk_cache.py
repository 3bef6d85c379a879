"""What is kept on disk between processes, in a folder for each purpose.

A file appears by a rename and carries its own checksum, so nothing is locked.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory(folder: str) -> Path:
    root = os.environ.get("REDUX_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root), "torch_reduce_ops", folder)


def _path(folder: str, key: str) -> Path:
    return directory(folder) / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(folder: str, key: str) -> bytes | None:
    """None if the entry is missing, unreadable or damaged."""
    try:
        stored = _path(folder, key).read_bytes()
    except OSError:
        return None
    code = stored[_CHECKSUM_BYTES:]
    return code if stored[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(folder: str, key: str, code: bytes) -> None:
    """Does nothing if the cache cannot be written."""
    path = _path(folder, key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, code) + code)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
