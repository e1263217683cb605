"""Bounded stores by key, on disk and in memory. Any fault on disk is a miss, and costs only time."""

import contextlib
import hashlib
import json
import logging
import os
import re
import sys
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from eggjit.diagnostics import error

DEFAULT_MEGABYTES = 256
MAX_ENTRIES = 4096
LIBRARIES = ("jax", "jaxlib", "numpy", "egglog", "llvmlite", "opt_einsum", "networkx", "highspy", "scipy")
OURS = re.compile(r"[0-9a-f]{64}\.eggjit(\.\w+)?")  # an entry, or one that is being written; nothing else is deleted
CHECKSUM_BYTES = 32
IMPORTED_AT = time.time()

log = logging.getLogger("eggjit")
Value = TypeVar("Value")


def key(*parts: Any) -> str:
    """A name for `parts`, which need a stable `repr`. It changes with eggjit's source and its libraries' versions."""
    return hashlib.sha256(repr((build(), parts)).encode()).hexdigest()


def load(name: str) -> Any:
    """The JSON data stored under a key, or None."""
    if not (path := path_of(name)):
        return None
    try:
        content = path.read_bytes()
        if content[:CHECKSUM_BYTES] != checksum(name, content[CHECKSUM_BYTES:]):
            raise ValueError("it is damaged")
        value = json.loads(content[CHECKSUM_BYTES:])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as problem:
        log.info("cannot use the cache entry %s: %s", path, problem)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the entries used longest ago go first
    return value


def store(name: str, value: Any) -> None:
    """Stores JSON data under a key. A reader sees a whole entry or none."""
    if not (path := path_of(name)) or edited_since_import():
        return
    content = json.dumps(value, separators=(",", ":")).encode()
    if len(content) > capacity() / 4:
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(checksum(name, content) + content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        trim(path.parent)
    except OSError as problem:
        log.info("cannot write to the cache in %s: %s", path.parent, problem)


def capacity() -> int:
    text = os.environ.get("EGGJIT_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise error("O001", f"{text!r} is no value of EGGJIT_CACHE_MB", "give a whole number; 0 turns the cache off")
    return int(text) << 20


def path_of(name: str) -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("EGGJIT_CACHE_DIR") or (os.path.isabs(home) and os.path.join(home, "eggjit"))
    return Path(os.path.expanduser(folder), f"{name}.eggjit") if folder and capacity() else None


def checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def trim(folder: Path) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process trims too
            if OURS.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    room = capacity()
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        room -= size
        if room < 0 or count >= MAX_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(path)


@cache
def sources() -> list[Path]:
    return sorted(
        path for path in Path(__file__).parent.rglob("*.*") if path.suffix in (".py", ".rules", ".toml", ".ll")
    )


@cache
def build() -> str:
    """What stands behind every result. Versions are read from the names of folders, so that nothing is imported."""
    installed: set[str] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            installed.update(name for name in os.listdir(folder or ".") if name.lower().split("-")[0] in LIBRARIES)
    digest = hashlib.sha256(repr((sys.version_info[:2], sorted(installed))).encode())
    for path in sources():
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def edited_since_import() -> bool:
    """If so, this process may run older code than its keys say."""
    return not all(path.exists() and not IMPORTED_AT < path.stat().st_mtime <= time.time() for path in sources())


class Recent(Generic[Value]):
    """The values used last, up to a count, for any number of threads."""

    def __init__(self, count: int):
        self.count, self.lock = count, threading.Lock()
        self.values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, name: Hashable) -> Value | None:
        with self.lock:
            if name in self.values:
                self.values.move_to_end(name)
            return self.values.get(name)

    def put(self, name: Hashable, value: Value) -> None:
        with self.lock:
            self.values[name] = value
            while len(self.values) > self.count:
                self.values.popitem(last=False)

    def clear(self) -> None:
        with self.lock:
            self.values.clear()
