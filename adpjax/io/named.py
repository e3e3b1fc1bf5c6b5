"""A model whose states and actions have the names that a user's table gave them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

from adpjax.core.pytree import static
from adpjax.io.headers import some
from adpjax.mdp.sparse import SparseMDP


@dataclass(frozen=True, eq=False)
class Names:
    states: pd.Index
    actions: pd.Index
    menus: np.ndarray | None = None
    """Where each state has few of very many actions, it numbers its own from 0. This holds their
    places in `actions`, as [S, A]."""

    # JAX compares these at every compiled call, so the usual case must not read the names.
    def __hash__(self) -> int:
        return hash((len(self.states), len(self.actions)))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Names)
            and self.states.equals(other.states)
            and self.actions.equals(other.actions)
            and np.array_equal(self.menus, other.menus)  # type: ignore[arg-type]
        )

    def places(self, policy: ArrayLike) -> np.ndarray:
        """The place in `actions` of the action that each state takes."""
        policy = np.asarray(policy)
        return policy if self.menus is None else self.menus[np.arange(len(self.menus)), policy]


class NamedMDP(SparseMDP):
    """A sparse table with `names.states` and `names.actions`. Every solver takes it."""

    names: Names = static()
    minimize: bool
    """Whether the user gave costs. `rewards` and a solution's `values` are their negatives."""

    def __init__(self, table: SparseMDP, names: Names, minimize: bool = False) -> None:
        self._set(**vars(table) | {"names": names, "minimize": minimize})

    def __repr__(self) -> str:
        costs = "; costs" * self.minimize
        return (
            f"{super().__repr__().removesuffix(')')}{costs}; states {some(self.names.states, 3)}; "
            f"actions {some(self.names.actions, 3)})"
        )
