"""Models and solutions on disk, as .npz files that hold no code.

The arrays are defined by what they mean, not by how a release holds them, so that every later
release can open them. Only a table with names needs pandas, and only a gridworld `problems`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from adpjax.core.status import ModelError
from adpjax.core.storage import Contents, FilePath, local_path, read, write
from adpjax.exact.solution import AverageSolution, History, Solution
from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.post_decision import ShockMDP
from adpjax.mdp.sparse import SparseMDP
from adpjax.modeling.space import Space

FORMAT_VERSION = 1
_SOLUTION_ARRAYS = "values", "policy", "error_bound", "status", "iterations", "work"
_AVERAGE_ARRAYS = "gain", "gain_bounds", "state_gains"
_ROLES = "states", "actions"


def save(path: FilePath, item: Any) -> None:
    """Write a table or a solution to an .npz file, or a fit to a folder, for `load`.

    Args:
        path: Where to write. What was there stays whole until the new file is complete.
        item: A dense, sparse or shock table, a solution or a batch of them, or a fit.

    Raises:
        TypeError: The item is defined by functions, as a `Problem` is. No code is saved.
        ModelError: It is a batch of models.
        OSError: The path cannot be written.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     adp.io.save(f"{folder}/forest.npz", adp.problems.forest())
        ...     adp.io.load(f"{folder}/forest.npz").shape
        (3, 2)
    """
    if hasattr(item, "save"):
        return item.save(path)
    if isinstance(item, Solution):
        description, arrays = _describe_solution(item)
        spaces: Any = item.states, item.actions
    elif isinstance(item, DenseMDP | SparseMDP | ShockMDP):
        description, arrays = _describe_table(item)
        spaces = item.spaces or (None, None)
    else:
        raise TypeError(
            f"A {type(item).__name__} cannot be saved: `save(path, item)` takes a dense, sparse "
            "or shock table, a solution or a fit. What is defined by functions is kept as code."
        )
    for role, space in zip(_ROLES, spaces, strict=True):
        if space is not None:
            axes = {name: _describe_axis(axis) for name, axis in space.layout}
            description.setdefault("spaces", {})[role] = axes
            arrays |= {f"{role}.{name}": grid for name, grid in space.grids.items()}
    write(path, FORMAT_VERSION, description, arrays)


def load(path: FilePath) -> Any:
    """Read what `save` wrote, in this release or in any earlier one. Nothing is unpickled.

    Args:
        path: An .npz file, or the folder of a fit. For a fit that needs your own network, problem
            or policy, use `adpjax.fitted.load`.

    Returns:
        The table, solution or fit.

    Raises:
        FileNotFoundError: Nothing is saved there.
        ModelError: The file is damaged, of a newer format, or not one that `save` wrote.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     adp.io.save(f"{folder}/solution.npz", adp.solve(adp.problems.forest()))
        ...     print(adp.io.load(f"{folder}/solution.npz").policy)
        [0 0 0]
    """
    if local_path(path).is_dir():
        from adpjax.io.named_fit import load_fit

        return load_fit(path)
    description, arrays = read(path, FORMAT_VERSION)
    restore = _restore_solution if description["kind"] == "solution" else _restore_table
    return restore(description, arrays)


def _describe_table(table: DenseMDP | SparseMDP | ShockMDP) -> Contents:
    if len(table.shape) != 2:
        raise ModelError("This is a batch of models. Save them one at a time.")
    arrays = {
        "rewards": table.rewards,
        "reward_error": table.reward_error,
        "discount": np.asarray(table.discount, float) + np.asarray(table.discount_error, float),
        "terminal": table.terminal,
        "ending": table.ending,
    }
    if isinstance(table, DenseMDP):
        return {"kind": "dense"}, arrays | {"transitions": table.transitions}
    if isinstance(table, ShockMDP):
        chance: Any = table.chance
        arrays |= {"shock_transitions": chance.transitions, "successors": table.moves[..., 0]}
        return {"kind": "shock"}, arrays
    description: dict[str, Any] = {"kind": "sparse"}
    matrix = table.to_scipy()
    arrays |= {"probabilities": matrix.data, "successors": matrix.indices, "starts": matrix.indptr}
    if hasattr(table, "cells"):
        description["map"] = table.cells
    if hasattr(table, "names") and hasattr(table, "minimize"):
        names = table.names
        description |= {"states": names.states.tolist(), "actions": names.actions.tolist()}
        description["minimize"] = table.minimize
        arrays["menus"] = names.action_indices
    return description, arrays


def _restore_table(description: dict[str, Any], arrays: dict[str, Any]) -> Any:
    rewards = arrays["rewards"]
    arguments = rewards, arrays["discount"], None, arrays.get("terminal")
    table: Any
    if description["kind"] == "dense":
        table = DenseMDP(arrays["transitions"], *arguments)
    elif description["kind"] == "shock":
        shock = arrays["shock_transitions"]
        rewards = rewards.reshape(-1, len(shock), rewards.shape[1])
        table = ShockMDP(shock, rewards, arrays["discount"], arrays["successors"])
    else:
        entries = arrays["probabilities"], arrays["successors"], arrays["starts"]
        matrix = sparse.csr_array(entries, (rewards.size, len(rewards)))
        table = SparseMDP.from_scipy(matrix, *arguments)
    table._set(reward_error=jnp.asarray(arrays["reward_error"], float))
    if spaces := _restore_spaces(description, arrays):
        table._set(spaces=tuple(spaces[role] for role in _ROLES))
    if "ending" in arrays:
        table = table.with_ending(arrays["ending"])
    if "map" in description:
        from adpjax.problems import GridWorld

        world = object.__new__(GridWorld)
        world._set(**vars(table), cells=tuple(description["map"]))
        return world
    if "states" in description:
        import pandas as pd

        from adpjax.io.named import NamedMDP, Names

        states, actions = (pd.Index(description[name]) for name in ("states", "actions"))
        return NamedMDP(table, Names(states, actions, arrays.get("menus")), description["minimize"])
    return table


def _describe_solution(solution: Solution) -> Contents:
    arrays = {name: getattr(solution, name) for name in (*_SOLUTION_ARRAYS, "probabilities")}
    if solution.history is not None:
        arrays |= {f"history.{name}": x for name, x in solution.history._asdict().items()}
    if isinstance(solution, AverageSolution):
        arrays |= {name: getattr(solution, name) for name in _AVERAGE_ARRAYS}
    return {"kind": "solution"}, arrays


def _restore_solution(description: dict[str, Any], arrays: dict[str, Any]) -> Solution:
    names = *_SOLUTION_ARRAYS, *arrays.keys() & {"probabilities"}
    averages = _AVERAGE_ARRAYS if "gain" in arrays else ()
    fields = {name: _unrounded(arrays[name]) for name in (*names, *averages)}
    if "history.residual" in arrays:
        fields["history"] = History(*(_unrounded(arrays[f"history.{x}"]) for x in History._fields))
    kind: Any = AverageSolution if averages else Solution
    return kind(**fields, **_restore_spaces(description, arrays))


def _restore_spaces(description: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Space]:
    spaces = {}
    for role, axes in description.get("spaces", {}).items():
        space = Space(**{name: _restore_axis(axis) for name, axis in axes.items()})
        grids = {name: _unrounded(arrays[f"{role}.{name}"]) for name in space.grids}
        spaces[role] = space.replace(grids=grids)
    return spaces


def _describe_axis(axis: range | tuple[range, ...] | int) -> dict[str, Any]:
    if isinstance(axis, range):
        return {"range": [axis.start, axis.stop, axis.step]}
    return {"grid": axis} if isinstance(axis, int) else {"vector": [*map(_describe_axis, axis)]}


def _restore_axis(axis: dict[str, Any]) -> Any:
    if "range" in axis:
        return range(*axis["range"])
    return np.arange(axis["grid"]) if "grid" in axis else [*map(_restore_axis, axis["vector"])]


def _unrounded(array: np.ndarray) -> Any:
    """Where JAX would round float64 to float32, and so break the error bound, NumPy keeps it."""
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if fits else array
