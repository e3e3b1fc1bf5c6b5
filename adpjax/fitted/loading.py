"""Reading fits: the saved arrays are put into pytrees that are built anew, as no code is saved."""

from typing import Any

import jax
import jax.numpy as jnp

from adpjax.core.status import ModelError
from adpjax.core.storage import FilePath, Folder
from adpjax.fitted.coverage import Coverage
from adpjax.fitted.experience import GrowingBatch
from adpjax.fitted.health import FitHistory, ValueRange
from adpjax.fitted.linear import Linear
from adpjax.fitted.networks import MLP, ConvNet
from adpjax.fitted.neural import as_approximator
from adpjax.fitted.q_evaluation import EvaluationFit, as_target_policy
from adpjax.fitted.q_iteration import QFit, logged_rows
from adpjax.fitted.value_iteration import ValueFit, visited_states
from adpjax.modeling.table_problem import as_problem

_CLASSES = {x.__name__: x for x in (QFit, ValueFit, EvaluationFit, MLP, ConvNet, Linear)}


def load(path: FilePath, *, network: Any = None, problem: Any = None, policy: Any = None) -> Any:
    """Read what `fit.save` wrote. Code is not saved, so pass again whatever was your own.

    Args:
        path: The folder, written by this release or any earlier one.
        network: Needed unless it was the default, an `MLP`, a `ConvNet` or a plain `Linear()`.
        problem: Needed for a fit of values, and to go on growing a batch.
        policy: Needed for an evaluation.

    Returns:
        The fit, or the many runs, that were saved, in the precision that JAX now has.

    Raises:
        FileNotFoundError: The folder holds no fit.
        ModelError: It is damaged or of a newer format, or an argument is missing or does not match.

    Example:
        >>> import tempfile
        >>> data = adp.Transitions([1.0, 1.0], [0, 1], [0.0, 1.0], [1.0, 1.0], [False, False])
        >>> key, linear = jax.random.key(0), adp.fitted.Linear()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     adp.fitted_q_iteration(key, data, 0.5, network=linear, rounds=30).save(folder)
        ...     adp.fitted.load(folder).act([1.0]).tolist()
        [1]
    """
    return load_with_names(path, network, problem, policy)[0]


def load_with_names(path: FilePath, network: Any, problem: Any, policy: Any) -> tuple[Any, Any]:
    """The fit of `load`, and the names that were saved with it, or None."""
    if (contents := Folder(path, "fit").read()) is None:
        raise FileNotFoundError(f"There is no saved fit in {path}.")
    saved, arrays = contents
    leaves = {k: [arrays[f"{k}-{i}"] for i in range(len(x))] for k, x in saved["shapes"].items()}
    kind, static = _CLASSES[saved["kind"]], saved["settled"]
    shape = static["observation_shape"] = tuple(static["observation_shape"])
    if network is None:
        name, arguments = _required("network", saved["network"])
        network = _CLASSES[name](**arguments)
    inputs = jax.ShapeDtypeStruct((1, *shape), static["observation_dtype"])
    key, initialize = jax.random.key(0), as_approximator(network).initialize
    function = jax.eval_shape(lambda: initialize(key, inputs, saved["outputs"], saved["copies"]))
    shapes = [x.shape[leaves["status"][0].ndim :] for x in leaves["function"]]
    if [x.shape for x in jax.tree.leaves(function)] != shapes:
        raise ModelError("`network` has other parameters than the network that was saved.")
    layouts = {
        "function": function,
        "history": FitHistory(*[jnp.zeros(())] * len(FitHistory._fields)),
        "limits": ValueRange.unknown(),
        "workspace": leaves["workspace"],
        "coverage": Coverage(*leaves["coverage"]) if leaves.get("coverage") else None,
    }
    if kind is ValueFit:
        layouts["problem"] = as_problem(_required("problem", problem))
    if kind is EvaluationFit:
        layouts["policy"] = as_target_policy(_required("policy", policy))
    if problem is None or saved["stride"] is None:
        layouts["batch"], leaves["batch"] = None, []
    else:
        keep = visited_states if kind is ValueFit else logged_rows
        batch = jax.eval_shape(lambda: GrowingBatch.start(key, as_problem(problem), keep, 1, 1))
        layouts["batch"] = batch.replace(stride=saved["stride"])
    fields = {name: _fill(name, layouts.get(name, xs and xs[0]), xs) for name, xs in leaves.items()}
    return kind(**fields, **static), saved["names"]


def _fill(name: str, layout: Any, arrays: list[Any]) -> Any:
    """Put arrays into a layout, in its number types: x64 may have been set otherwise on saving."""
    likes, structure = jax.tree.flatten(layout)
    if len(likes) != len(arrays):
        raise ModelError(f"The saved {name} does not match what was passed to `load`.")
    return jax.tree.unflatten(structure, map(jnp.asarray, arrays, map(jnp.result_type, likes)))


def _required(name: str, value: Any) -> Any:
    if value is None:
        raise ModelError(f"This fit was made with a {name} that is not saved: pass `{name}` again.")
    return value
