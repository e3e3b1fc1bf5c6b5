"""Models from .npz files that hold a table's arrays."""

from typing import Any

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from adpjax.core.arguments import as_array
from adpjax.core.status import ModelError
from adpjax.core.storage import DESCRIPTION
from adpjax.io.archive import load
from adpjax.io.headers import meaning
from adpjax.io.named import NamedMDP, Names
from adpjax.io.sources import check_unpacked_size, existing, open_arrays
from adpjax.mdp.dense import DenseMDP
from adpjax.mdp.model import Model
from adpjax.mdp.sparse import SparseMDP

_SHORT_NAMES = {"r": "rewards", "gamma": "discount", "beta": "discount"}
_OPTIONAL = {"discount", "allowed", "terminal"}


def read_arrays(source: Any, discount: ArrayLike | None, minimize: bool) -> Model | None:
    """The model in the file, or None if its arrays are the columns of a table."""
    path = existing(source)
    with open_arrays(path) as file:
        if DESCRIPTION in file:
            return _saved_model(path, discount, minimize)
        if "state" in map(meaning, file):
            return None
        check_unpacked_size(path)
        arrays = {_SHORT_NAMES.get(name.lower(), name.lower()): file[name] for name in file}
    if discount is not None:
        arrays["discount"] = np.asarray(discount)
    if "p" in arrays:
        _from_either_layout(arrays)
    build: Any = {
        ("rewards", "transitions"): DenseMDP,
        ("probabilities", "rewards", "successors"): SparseMDP,
    }.get(tuple(sorted(arrays.keys() - _OPTIONAL)))
    if build is None:
        raise ModelError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. A model needs rewards, with either "
            "transitions or successors and probabilities. It may add discount, allowed, terminal."
        )
    if "discount" not in arrays:
        raise ModelError(f"{path} has no discount: give --discount (discount=).")
    if not minimize:
        return build(**arrays)
    model = build(**arrays | {"rewards": -as_array("rewards", arrays["rewards"], float)})
    return _with_costs(model, arrays)


def _saved_model(path: Any, discount: ArrayLike | None, minimize: bool) -> Model:
    model = load(path)
    if not isinstance(model, Model):
        raise ModelError(f"{path} holds a solution, not a model.")
    if minimize and not getattr(model, "minimize", False):
        raise ModelError(f"{path} was saved with rewards, not costs: leave out --minimize.")
    return model if discount is None else model.replace(discount=discount)


def _from_either_layout(arrays: dict[str, np.ndarray]) -> None:
    """`P` is [A, S, S] in some libraries and [S, A, S] in others."""
    shape = arrays["p"].shape
    if len(shape) == 3 and len(set(shape)) == 1 and shape[0] > 1:
        raise ModelError(
            f"P has shape {list(shape)}, which may be [A, S, S] or [S, A, S]. Save it as "
            "`transitions`, in the layout [S, A, S]."
        )
    arrays["transitions"] = arrays.pop("p")
    if len(shape) == 3 and shape[1] == shape[2]:
        for name in "transitions", "rewards":
            if np.shape(arrays.get(name, 0)) == shape:
                arrays[name] = arrays[name].swapaxes(0, 1)


def _with_costs(model: Any, arrays: dict[str, np.ndarray]) -> NamedMDP:
    """Only a `NamedMDP` remembers to report its values as costs."""
    if isinstance(model, DenseMDP):
        matrix = arrays["transitions"].reshape(-1, model.num_states)
        discount, terminal = arrays["discount"], model.terminal
        table = SparseMDP.from_scipy(matrix, model.rewards, discount, terminal=terminal)
        table._set(reward_error=model.reward_error)
        model = table
    return NamedMDP(model, Names(*map(pd.RangeIndex, model.shape)), minimize=True)
