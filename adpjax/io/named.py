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
    """The names of a model's states and actions, in the order of their numbers."""

    states: pd.Index
    actions: pd.Index
    action_indices: np.ndarray | None = None
    """Where each state has few of very many actions, it numbers its own from 0. This holds their
    indices in `actions`, as [S, A]."""

    # JAX compares these at every compiled call, so the usual case must not read the names.
    def __hash__(self) -> int:
        return hash((len(self.states), len(self.actions)))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Names)
            and self.states.equals(other.states)
            and self.actions.equals(other.actions)
            and np.array_equal(self.action_indices, other.action_indices)  # type: ignore[arg-type]
        )

    def places(self, policy: ArrayLike) -> np.ndarray:
        """For [S] action numbers, the index in `actions` of the action that each state takes."""
        policy = np.asarray(policy)
        indices = self.action_indices
        return policy if indices is None else indices[np.arange(len(indices)), policy]


class NamedMDP(SparseMDP):
    """A `SparseMDP` with `names.states` and `names.actions`. Every solver takes it.

    `read_model` makes one, and `policy_table` and the plots use its names.

    Args:
        table: The model, in numbers.
        names: The names of its S states and of its actions.
        minimize: Whether the table's rewards are the negatives of the user's costs.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"state": ["new", "worn"], "action": ["run", "repair"]})
        >>> table = table.assign(next_state=["worn", "new"], probability=1, reward=[10, -8])
        >>> adp.io.read_model(table, discount=0.9).names.actions.tolist()
        ['run', 'repair']
    """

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
