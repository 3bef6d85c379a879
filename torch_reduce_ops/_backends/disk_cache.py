"""Keeps bytes on disk between processes, such as compiled kernels. Each purpose has a folder of its own.

An entry is one file: a checksum, and then the contents. It is written under another name and then renamed,
so processes can share the cache without locks.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _path(folder: str, key: str) -> Path:
    root = os.environ.get("REDUX_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
    return Path(os.path.expanduser(root), "torch_reduce_ops", folder, name)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def read(folder: str, key: str) -> bytes | None:
    """Returns an entry's contents, or None if it is missing, unreadable or damaged."""
    try:
        stored = _path(folder, key).read_bytes()
    except OSError:
        return None
    contents = stored[_CHECKSUM_BYTES:]
    return contents if stored[:_CHECKSUM_BYTES] == _checksum(key, contents) else None


def write(folder: str, key: str, contents: bytes) -> None:
    """Stores an entry, or does nothing if the cache cannot be written."""
    path = _path(folder, key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, contents) + contents)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
