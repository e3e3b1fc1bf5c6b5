"""Starting a command quickly: its imports, and JAX's persistent compilation cache."""

import atexit
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

MAX_BYTES = 256 << 20
"""JAX can bound the cache only with a file lock, on which concurrent commands would wait."""


@contextmanager
def quick_start() -> Iterator[None]:
    """Set up a process for a command. A program that has already loaded JAX is left as it is."""
    if "jax" in sys.modules:
        yield
        return
    with compilation_cache():
        # Searching these libraries for garbage, now and at exit, takes a fifth of a small solve.
        gc.disable()
        for library in "jax", "pandas":
            importlib.import_module(library)
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
        yield


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Have JAX, which must not be loaded yet, keep what it compiles for the next command."""
    switch = os.getenv("JAX_ENABLE_COMPILATION_CACHE", "").lower()
    off = switch in ("0", "f", "false", "n", "no", "off")
    folder = None if off or "JAX_COMPILATION_CACHE_DIR" in os.environ else _private_folder()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder or ""))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show, room = warnings.showwarning, MAX_BYTES

    def on_warning(message: Any, *details: Any) -> None:
        nonlocal room
        if "persistent compilation cache" in str(message):
            room = 0  # JAX compiles instead, but never replaces a damaged entry.
        else:
            show(message, *details)

    warnings.filterwarnings("always", ".*persistent compilation cache")
    warnings.showwarning = on_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        if folder:
            prune(folder, room)


def prune(folder: Path, room: int) -> None:
    """Keep the most recently used entries that fit in `room` bytes."""
    with suppress(OSError):  # Another command may be pruning too.
        for entry in sorted(folder.glob("*-cache"), key=os.path.getatime, reverse=True):
            if (room := room - entry.stat().st_size) <= 0:
                entry.unlink()


def _private_folder() -> Path | None:
    """Entries are machine code, so a folder in which others can write is not used."""
    try:
        (folder := user_cache_path("adpjax", appauthor=False)).mkdir(0o700, True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):
        return None
    shared = os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & 0o022)
    return None if shared else folder
