"""Fits on disk: their arrays through Orbax, and a description in JSON. No code is stored."""

import dataclasses
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adpjax.core.status import ModelError
from adpjax.fitted.coverage import Coverage
from adpjax.fitted.driver import as_approximator
from adpjax.fitted.experience import Experience
from adpjax.fitted.fit import Fit
from adpjax.fitted.health import History, Limits
from adpjax.fitted.linear import Linear
from adpjax.fitted.networks import MLP, ConvNet
from adpjax.fitted.q_evaluation import EvaluationFit, as_observer
from adpjax.fitted.q_iteration import QFit, logged_rows
from adpjax.fitted.value_iteration import ValueFit, visited_states
from adpjax.modeling.table_problem import as_problem

FORMAT_VERSION = 1

_DESCRIPTION = "adpjax-fit.json"
_ARRAYS = "adpjax-arrays-"
_KINDS = {kind.__name__: kind for kind in (QFit, ValueFit, EvaluationFit)}
_RECIPES = {recipe.__name__: recipe for recipe in (MLP, ConvNet, Linear)}
_SETTLED_FIELDS = "observation_shape", "observation_dtype", "masked", "width"


def destination(path: str | os.PathLike[str]) -> Path:
    """Check that a fit could be saved here without harm, which is best known before training."""
    folder = Path(path).expanduser()
    if folder.is_file() or (any(folder.glob("[!.]*")) and not any(folder.glob(f"{_ARRAYS}*"))):
        raise FileExistsError(f"{folder} holds something other than a fit. Choose another path.")
    return folder


def save(fit: Fit, path: str | os.PathLike[str], names: Any = None) -> None:
    """Write a fit, or many from `jax.vmap`, to a folder that is new, empty or holds a fit.

    An earlier fit stays whole until the description, which names the folder of arrays, is replaced.
    """
    import orbax.checkpoint as ocp  # It takes a second to import.

    folder, arrays_name = destination(path).resolve(), f"{_ARRAYS}{uuid.uuid4().hex}"
    fields = dict(vars(fit))
    settled = {name: fields.pop(name) for name in _SETTLED_FIELDS if name in fields}
    leaves = {name: [np.asarray(x) for x in jax.tree.leaves(tree)] for name, tree in fields.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "kind": type(fit).__name__,
        "arrays": arrays_name,
        "names": names,
        "settled": settled,
        "network": _recipe(fit.function),
        "outputs": fit.function.outputs,
        "copies": fit.function.copies,
        "stride": fit.batch and fit.batch.stride,
        "shapes": {name: [leaf.shape for leaf in arrays] for name, arrays in leaves.items()},
    }
    # Orbax refuses empty arrays; their shapes are enough to rebuild them.
    arrays = {f"{name}-{i}": x for name in leaves for i, x in enumerate(leaves[name]) if x.size}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / arrays_name, arrays)
    draft = folder / arrays_name / _DESCRIPTION
    draft.write_text(json.dumps(description))
    draft.replace(folder / _DESCRIPTION)
    for stale in set(folder.glob(f"{_ARRAYS}*")) - {folder / arrays_name}:
        shutil.rmtree(stale)


def load(
    path: str | os.PathLike[str], *, network: Any = None, problem: Any = None, policy: Any = None
) -> Any:
    """Read what `fit.save` wrote. Code is not saved, so pass again whatever was your own.

    Args:
        network: Needed unless it was the default, an `MLP`, a `ConvNet` or a plain `Linear()`.
        problem: Needed for a fit of values, and to go on growing a batch.
        policy: Needed for an evaluation.
    """
    description, leaves = _read(Path(path).expanduser().resolve())
    kind = _KINDS[description["kind"]]
    settled = description["settled"]
    settled["observation_shape"] = tuple(settled["observation_shape"])
    problem = None if problem is None else as_problem(problem)
    layouts = {
        "function": _function_layout(description, network),
        "history": History(*(jnp.zeros(()) for _ in History._fields)),
        "limits": Limits.unknown(),
        "workspace": leaves["workspace"],
    }
    if kind is QFit:
        layouts["coverage"] = Coverage(*leaves["coverage"]) if leaves["coverage"] else None
    if kind is ValueFit:
        layouts["problem"] = _required("problem", problem)
    if kind is EvaluationFit:
        layouts["policy"] = as_observer(_required("policy", policy))
    if problem is None or description["stride"] is None:
        layouts["batch"], leaves["batch"] = None, []
    else:
        keep = visited_states if kind is ValueFit else logged_rows
        batch = jax.eval_shape(lambda: Experience.start(jax.random.key(0), problem, keep, 1))
        layouts["batch"] = batch.replace(stride=description["stride"])
    runs = leaves["status"][0].ndim
    if [x.shape for x in jax.tree.leaves(layouts["function"])] != [
        x.shape[runs:] for x in leaves["function"]
    ]:
        raise ModelError("`network` has other parameters than the network that was saved.")
    fields = {name: _fill(name, layouts.get(name, xs and xs[0]), xs) for name, xs in leaves.items()}
    return kind(**fields, **settled)


def describe(folder: Path) -> dict[str, Any]:
    if not (folder / _DESCRIPTION).is_file():
        raise FileNotFoundError(f"There is no saved fit in {folder}.")
    description = json.loads((folder / _DESCRIPTION).read_text())
    if (version := description.get("format_version")) != FORMAT_VERSION:
        raise ModelError(
            f"{folder} has format {version}; this adpjax reads format {FORMAT_VERSION}."
        )
    return description


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    import orbax.checkpoint as ocp

    description = describe(folder)
    with ocp.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(folder / description["arrays"])
    return description, {
        name: [arrays[f"{name}-{i}"] if all(s) else np.zeros(s) for i, s in enumerate(shapes)]
        for name, shapes in description["shapes"].items()
    }


def _fill(name: str, layout: Any, arrays: list[Any]) -> Any:
    """Put arrays into a layout, in its number types: x64 may have been set otherwise on saving."""
    likes, structure = jax.tree.flatten(layout)
    if len(likes) != len(arrays):
        raise ModelError(f"The saved {name} does not match what was passed to `load`.")
    types = [jax.dtypes.canonicalize_dtype(jnp.result_type(like)) for like in likes]
    return jax.tree.unflatten(structure, map(jnp.asarray, arrays, types))


def _recipe(function: Any) -> list[Any] | None:
    """The name and arguments of a network that adpjax can build again by itself."""
    if isinstance(function, Linear):
        return None if function.features else ["Linear", {}]
    recipe = function.modules[0].definition
    return (
        [type(recipe).__name__, dataclasses.asdict(recipe)]
        if type(recipe) in (MLP, ConvNet)
        else None
    )


def _function_layout(description: dict[str, Any], network: Any) -> Any:
    if network is None:
        name, arguments = _required("network", description["network"])
        network = _RECIPES[name](**arguments)
    settled = description["settled"]
    inputs = jax.ShapeDtypeStruct((1, *settled["observation_shape"]), settled["observation_dtype"])
    sizes = description["outputs"], description["copies"]
    function = as_approximator(network)
    return jax.eval_shape(lambda: function.initialize(jax.random.key(0), inputs, *sizes))


def _required(name: str, value: Any) -> Any:
    if value is None:
        raise ModelError(f"This fit was made with a {name} that is not saved: pass `{name}` again.")
    return value
