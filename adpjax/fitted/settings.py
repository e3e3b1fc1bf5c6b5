"""The options that all fitted solvers share."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.pytree import Pytree, static


class Settings(Pytree):
    """Keyword options of every fitted solver. Integers and flags recompile; the rest is traced.

    Example:
        >>> adp.fitted.Settings(rounds=100).rounds
        100
    """

    rounds: int = 500
    """How many times targets are frozen and regressed on."""
    updates: int = 64
    """Gradient steps in each round."""
    batch_size: int = 256
    """Examples in each gradient step."""
    optimizer: optax.GradientTransformation | None = static(default=None)
    """Any Optax optimiser. The default is Adam."""
    learning_rate: ArrayLike = 5e-3
    """The default optimiser's step size."""
    anneal: bool = True
    """Whether the optimiser's steps shrink towards zero over the rounds."""
    track: Any = None
    """A problem in which to roll out the policy now and then, for the returns in the history."""
    track_every: int = 20
    """Rounds between those rollouts."""
    track_episodes: int = 16
    """Episodes in each of them."""
    progress: bool = False
    """Whether to show a progress bar."""
    pause_at: ArrayLike | None = None
    """Stop after this round. The same call with `resume=fit` carries on exactly."""
    checkpoint: Any = static(default=None)
    """A folder in which to save the run as it goes, and from which to resume it."""
    checkpoint_seconds: float = 60.0
    """The time between checkpoints."""

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            kind = type(self.optimizer).__name__
            raise TypeError(f"`optimizer` must be an Optax one, like optax.adam(1e-3), not {kind}.")
        for name in ("rounds", "updates", "batch_size", "track_every", "track_episodes"):
            if not hasattr(count := getattr(self, name), "__index__") or count < 1:
                raise ValueError(f"`{name}` must be a positive integer, not {count!r}.")

    def step_scale(self, round: Array) -> Array:
        """The factor on the optimiser's steps in this round, falling from 1 towards 0."""
        return (1 + jnp.cos(jnp.pi * round / self.rounds)) / 2 if self.anneal else jnp.ones(())
