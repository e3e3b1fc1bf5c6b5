"""The one way to store things: an .npz file of arrays and a description, replaced atomically.

The description is JSON with a format version, held as the bytes of the array `adpjax`. No code is
stored, and nothing is unpickled. `adpjax --help` loads this, so JAX and NumPy load late.
"""

import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NoReturn

from adpjax.core.status import ModelError

FilePath = str | os.PathLike[str]
Contents = tuple[dict[str, Any], dict[str, Any]]
"""A description, and arrays by name."""

DESCRIPTION = "adpjax"
_FOLDER_VERSION = 2
_ORBAX_FOLDERS = {"fit": "adpjax-arrays-[0-9a-f]{32}", "checkpoint": r"adpjax_\d+"}


def local_path(path: FilePath) -> Path:
    """The path with `~` expanded. A URL is refused, as it would become a folder such as `gs:`."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(f"{path} is a URL. Give a path on a local or mounted disk.")
    return Path(path).expanduser()


def existing(source: FilePath) -> Path:
    """Check that there is a file to read."""
    if not (path := local_path(source)).is_file():
        raise FileNotFoundError(f"{path} is not a file." if path.exists() else f"No file {path}.")
    return path


def destination(path: FilePath) -> Path:
    """Check that a file could be written here, which is best known before the work is done."""
    if (path := local_path(path)).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write {path.name} in.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"There is no permission to write {path}.")
    return path


@contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is complete."""
    path = destination(path)
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=f".{path.name[:50]}-tmp", dir=path.parent) as folder:
        with (draft := Path(folder, path.name)).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """The arrays of any .npz file, each read when it is asked for. Nothing is unpickled."""
    from numpy.lib.npyio import NpzFile

    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
            yield arrays
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ModelError(f"{path} is damaged, or is not an .npz file: {error}.") from None
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ModelError(f"{path} holds Python objects. Save numbers or strings.") from None


def write(path: FilePath, version: int, description: dict[str, Any], arrays: Mapping) -> None:
    """Write a file for `read`. Arrays that are None are left out.

    NumPy's format lacks PRNG keys and types such as bfloat16. These are stored as unsigned
    integers, and the description names their types under `prng_keys` and `dtypes`.
    """
    import jax
    import numpy as np

    stored, description = {}, {"format_version": version, **description}
    for name, array in arrays.items():
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            description.setdefault("prng_keys", {})[name] = str(jax.random.key_impl(array))
            stored[name] = np.asarray(jax.random.key_data(array))
        elif array is not None:
            stored[name] = array = np.asarray(array)
            if array.dtype.isbuiltin == 2:  # NumPy's code for a type that an extension defines.
                description.setdefault("dtypes", {})[name] = array.dtype.name
                stored[name] = array.view(f"u{array.itemsize}")
    stored[DESCRIPTION] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    with replacing(path) as file:
        np.savez(file, **stored)  # type: ignore[arg-type]


def read(path: FilePath, version: int) -> Contents:
    """What `write` wrote, up to this format version. Asking for a missing entry is a ModelError."""
    import jax

    with open_arrays(path := existing(path)) as file:
        if DESCRIPTION not in file:
            raise ModelError(f"{path} was not written by `adpjax.io.save`. Try `read_model`.")
        description = _parse(path, file[DESCRIPTION].tobytes(), version)
        arrays = _Entries(path, {name: file[name] for name in file if name != DESCRIPTION})
    for name, dtype in description.get("dtypes", {}).items():
        arrays[name] = arrays[name].view(dtype)
    for name, generator in description.get("prng_keys", {}).items():
        arrays[name] = jax.random.wrap_key_data(arrays[name], impl=generator)
    return description, arrays


class Folder:
    """A user's folder, in which one file holds a "fit" or a "checkpoint". Others are left alone."""

    def __init__(self, path: FilePath, kind: str) -> None:
        self.path, self._kind = local_path(path).resolve(), kind
        self.file = self.path / f"adpjax-{kind}.npz"

    def read(self) -> Contents | None:
        """What was last written, in any format version, or None."""
        return read(self.file, _FOLDER_VERSION) if self.file.exists() else self._read_version_1()

    def write(self, description: dict[str, Any], arrays: Mapping) -> None:
        """Replace the contents. Every process must call this: the first writes, and others wait."""
        import jax

        written = False
        try:
            if jax.process_index() == 0:
                self.path.mkdir(parents=True, exist_ok=True)
                write(self.file, _FOLDER_VERSION, description, arrays)
                # Version 1 is superseded now, and so are the drafts of writers that were killed.
                self.file.with_suffix(".json").unlink(missing_ok=True)
                for stale in [*self.orbax_folders(), *self.path.glob(f".{self.file.name}-tmp*")]:
                    shutil.rmtree(stale, ignore_errors=True)
                written = True
        finally:
            written = from_first_process(written)
        if not written:
            raise OSError(f"Process 0 could not write {self.file}.")

    def orbax_folders(self) -> list[Path]:
        """The complete folders of arrays that format version 1 left here."""
        found = (marker.parent for marker in self.path.glob("*/_CHECKPOINT_METADATA"))
        return [x for x in found if re.fullmatch(_ORBAX_FOLDERS[self._kind], x.name)]

    def _read_version_1(self) -> Contents | None:
        """Version 1 has the same description in a JSON file, and its arrays in Orbax's format."""
        text, latest = self.file.with_suffix(".json"), self.path
        if self._kind == "checkpoint" and (steps := self.orbax_folders()):
            latest = max(steps, key=lambda step: int(step.name.removeprefix("adpjax_")))
            text = latest / "settings" / "metadata"
        elif not text.exists():
            return None
        import numpy as np
        import orbax.checkpoint as ocp  # It takes a second to import.

        description = _parse(self.path, existing(text).read_bytes(), 1)
        try:
            with ocp.PyTreeCheckpointer() as checkpointer:
                arrays = checkpointer.restore(latest / description.get("arrays", "arrays"))
        except Exception as error:  # Orbax has no error class of its own.
            raise ModelError(f"{self.path} is damaged: its arrays cannot be read.") from error
        for name, shapes in description.get("shapes", {}).items():  # Orbax holds no empty arrays.
            arrays |= {f"{name}-{i}": np.zeros(s) for i, s in enumerate(shapes) if not all(s)}
        return description, _Entries(self.path, arrays)


def from_first_process(flag: bool) -> bool:
    """Process 0's value of the flag. Every process waits until all have asked."""
    import jax
    from jax.experimental.multihost_utils import broadcast_one_to_all

    return flag if jax.process_count() == 1 else bool(broadcast_one_to_all(flag))


class _Entries(dict[str, Any]):
    """Entries read from `path`, which is damaged if one that is needed is not there."""

    def __init__(self, path: Path, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.path = path

    def __missing__(self, name: str) -> NoReturn:
        raise ModelError(f"{self.path} is damaged: `{name}` is missing.")


def _parse(path: Path, text: bytes, newest: int) -> dict[str, Any]:
    try:
        description = json.loads(text, object_hook=lambda entries: _Entries(path, entries))
        version = int(description["format_version"])
    except (ValueError, TypeError):
        raise ModelError(f"{path} is damaged: its description cannot be read.") from None
    if version > newest:
        raise ModelError(f"{path} has format version {version}, beyond {newest}. Upgrade adpjax.")
    return description
