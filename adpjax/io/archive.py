"""Models and solutions on disk, as .npz files that hold no code.

The array `adpjax` is a description in JSON, with the format's version. The other arrays are defined
by what they mean, not by how a release stores them, so that every later release can open them.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from adpjax.core.status import ModelError
from adpjax.exact.average import AverageSolution
from adpjax.exact.solution import History, Solution
from adpjax.io.named import NamedMDP, Names
from adpjax.io.sources import FilePath, existing, open_arrays
from adpjax.io.writing import replacing
from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.post_decision import ShockMDP
from adpjax.mdp.sparse import SparseMDP
from adpjax.modeling.space import Space
from adpjax.problems import GridWorld

FORMAT_VERSION = 1
DESCRIPTION = "adpjax"

_Parts = tuple[dict[str, Any], dict[str, Any]]
"""A description, and arrays, of which those that are None are left out."""
_Arrays = Mapping[str, np.ndarray]

_SOLUTION_ARRAYS = "values", "policy", "error_bound", "status", "iterations", "work"
_AVERAGE_ARRAYS = "gain", "gain_bounds", "state_gains"
_ROLES = "states", "actions"


def save(path: FilePath, item: Any) -> None:
    """Write a table or a solution to a file, or a fit to a folder, for `load`."""
    if hasattr(item, "save"):
        item.save(path)
        return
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
    text = json.dumps({"format_version": FORMAT_VERSION, **description})
    arrays[DESCRIPTION] = np.frombuffer(text.encode(), np.uint8)
    with replacing(path) as file:
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def load(path: FilePath) -> Any:
    """Read what `save` wrote, in this release or in any earlier one."""
    if Path(path).expanduser().is_dir():
        from adpjax.io.named_fit import load_fit

        return load_fit(path)
    with open_arrays(path := existing(path)) as arrays:
        if DESCRIPTION not in arrays:
            raise ModelError(f"{path} was not written by `adpjax.io.save`. Try `read_model`.")
        try:
            description = _checked_description(path, arrays[DESCRIPTION].tobytes())
            restore = _restore_solution if description["kind"] == "solution" else _restore_table
            return restore(description, arrays)
        except KeyError as error:
            raise ModelError(f"{path} is damaged: {error.args[0]} (missing).") from None


def _checked_description(path: Path, text: bytes) -> dict[str, Any]:
    try:
        description = json.loads(text)
        version = int(description["format_version"])
    except (ValueError, KeyError, TypeError):
        raise ModelError(f"{path} is damaged: its description cannot be read.") from None
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade adpjax."
        )
    return description


def _describe_table(table: DenseMDP | SparseMDP | ShockMDP) -> _Parts:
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
    if isinstance(table, GridWorld):
        description["map"] = table.cells
    if isinstance(table, NamedMDP):
        names = table.names
        description |= {"states": names.states.tolist(), "actions": names.actions.tolist()}
        description["minimize"] = table.minimize
        arrays["menus"] = names.menus
    return description, arrays


def _restore_table(description: dict[str, Any], arrays: _Arrays) -> Any:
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
        world = object.__new__(GridWorld)
        world._set(**vars(table), cells=tuple(description["map"]))
        return world
    if "states" in description:
        states, actions = (pd.Index(description[name]) for name in ("states", "actions"))
        return NamedMDP(table, Names(states, actions, arrays.get("menus")), description["minimize"])
    return table


def _describe_solution(solution: Solution) -> _Parts:
    arrays = {name: getattr(solution, name) for name in (*_SOLUTION_ARRAYS, "probabilities")}
    if solution.history is not None:
        arrays |= {f"history.{name}": x for name, x in solution.history._asdict().items()}
    if isinstance(solution, AverageSolution):
        arrays |= {name: getattr(solution, name) for name in _AVERAGE_ARRAYS}
    return {"kind": "solution"}, arrays


def _restore_solution(description: dict[str, Any], arrays: _Arrays) -> Solution:
    fields = {name: _whole(arrays[name]) for name in _SOLUTION_ARRAYS}
    if "probabilities" in arrays:
        fields["probabilities"] = _whole(arrays["probabilities"])
    if "history.residual" in arrays:
        fields["history"] = History(*(_whole(arrays[f"history.{x}"]) for x in History._fields))
    fields |= _restore_spaces(description, arrays)
    if "gain" in arrays:
        return AverageSolution(**fields, **{name: _whole(arrays[name]) for name in _AVERAGE_ARRAYS})
    return Solution(**fields)


def _restore_spaces(description: dict[str, Any], arrays: _Arrays) -> dict[str, Space]:
    spaces = {}
    for role, axes in description.get("spaces", {}).items():
        space = Space(**{name: _restore_axis(axis) for name, axis in axes.items()})
        grids = {name: _whole(arrays[f"{role}.{name}"]) for name in space.grids}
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


def _whole(array: np.ndarray) -> Any:
    """Where JAX would round float64 to float32, and so break the error bound, NumPy keeps it."""
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if fits else array
