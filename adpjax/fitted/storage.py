"""Writing fits. It needs none of their classes, which only `loading` does."""

from typing import Any

import jax
import numpy as np

from adpjax.core.storage import FilePath, Folder

_STATIC_FIELDS = "observation_shape", "observation_dtype", "masked", "width"


def destination(path: FilePath) -> Folder:
    """Check that a fit could be saved here without harm, which is best known before training."""
    folder = Folder(path, "fit")
    holds_fit = folder.file.exists() or folder.orbax_folders()
    if folder.path.is_file() or (any(folder.path.glob("[!.]*")) and not holds_fit):
        raise FileExistsError(f"{path} holds something other than a fit. Choose another path.")
    return folder


def save(fit: Any, path: FilePath, names: dict[str, Any] | None = None) -> None:
    """Write a fit, with the `names` from its log. Leaf i of a field is the array `field-i`."""
    fields = {k: jax.tree.leaves(x) for k, x in vars(fit).items() if k not in _STATIC_FIELDS}
    description = {
        "kind": type(fit).__name__,
        "names": names,
        "settled": {name: x for name, x in vars(fit).items() if name in _STATIC_FIELDS},
        "network": fit.function.recipe(),
        "outputs": fit.function.outputs,
        "copies": fit.function.copies,
        "stride": fit.batch and fit.batch.stride,
        "shapes": {name: [np.shape(x) for x in leaves] for name, leaves in fields.items()},
    }
    arrays = {f"{name}-{i}": x for name in fields for i, x in enumerate(fields[name])}
    destination(path).write(description, arrays)
