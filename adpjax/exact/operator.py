"""What the exact solvers iterate: a map from values to values, with a greedy policy."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adpjax.core.pytree import Pytree
from adpjax.core.rounding import epsilon, roundoff
from adpjax.core.xla.kernels import largest, materialized
from adpjax.core.xla.placement import replicated
from adpjax.core.xla.programs import compiled, one_kernel_if_small
from adpjax.mdp.chain import Chain
from adpjax.mdp.model import Profile

T = TypeVar("T")


class Backup(NamedTuple):
    """The result of applying an `Operator` once.

    Example:
        >>> q = jnp.array([[1.0, 3.0]])
        >>> print(adp.Backup(values=q.max(1), policy=q.argmax(1)).policy)
        [1]
    """

    values: Array
    """[S]."""
    policy: Any
    """What attains them: any array, or pytree of arrays, with a leading axis for the state."""
    probabilities: Array | None = None
    """[S, A], if the policy is stochastic."""


class Horizon(NamedTuple):
    """The least and the greatest `discount / (1 - discount)` of any state and action."""

    shortest: Any
    longest: Any

    @property
    def uniform(self) -> Any:
        """Whether adding a constant to the values leaves the span of the residual alone."""
        return self.shortest == self.longest


class Centering(NamedTuple):
    """What makes an operator act on `V - base` instead of `V`."""

    base: Any
    advantages: Any
    """Whatever the operator has worked out from the base, or None."""
    error: Any
    """A bound on the rounding error of that."""


class Operator(Pytree):
    """A Bellman operator T of your own, for any rule that a `Model` cannot express.

    `solve`, the named methods and `backward_induction` take one in place of a model. A subclass
    declares its parameters as fields, and defines `num_states`, `discount` and `backup`. Neither
    a linear expectation nor a finite set of actions is assumed.

    The error bound is proved under Blackwell's (1965) conditions: `V <= W` implies `T V <= T W`,
    and `T(V + c) <= T V + discount * c` for every constant `c >= 0`, with a discount below 1.

    Attributes:
        shift_invariant: Set it to True if the last holds with equality. Runs are then faster.

    Example:
        >>> class WorstCase(adp.Operator):
        ...     rewards: jax.Array
        ...     num_states, discount, shift_invariant = 2, 0.5, True
        ...     def backup(self, values):
        ...         q = self.rewards + self.discount * values.min()
        ...         return adp.Backup(q.max(1), q.argmax(1))
        >>> solution = adp.solve(WorstCase(rewards=jnp.array([[1.0, 0], [2, 3]])))
        >>> print(np.asarray(solution.values).round(3))
        [2. 4.]
    """

    centering: Centering | None = None
    """Solvers set this."""

    shift_invariant = False
    spaces = terminal = None

    if TYPE_CHECKING:  # A subclass may make either a field or a property.
        num_states = discount = cast(Any, None)

    def backup(self, values: Array) -> Backup:
        """`T values`, and the policy that attains it."""
        raise NotImplementedError(f"{type(self).__name__} must define `backup`.")

    # The rest has defaults, which a subclass replaces where it knows better.

    def linearize(self, values: Array, backup: Backup, dtype: Any) -> Chain:
        """The Jacobian of T at `values`, which is the discounted chain of the greedy policy."""
        chain = _Jacobian(operator=self, at=values, stopping=jnp.zeros(1, values.dtype))
        return materialized(chain.replace(stopping=1 - chain.step(jnp.ones_like(values))), dtype)

    def horizon(self) -> Horizon:
        longest = jnp.asarray(self.discount, self.dtype) / (1 - self.discount)
        return Horizon(longest if self.shift_invariant else jnp.zeros_like(longest), longest)

    def initial_policy(self) -> Any:
        """A placeholder in the shape of a policy."""
        values = jax.ShapeDtypeStruct((self.num_states,), self.dtype)
        like = jax.eval_shape(type(self).backup, self, values).policy
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)

    def backup_of_zero(self) -> Backup:
        """The first backup of a run, for which no transition has to be read."""
        return self.backup(jnp.zeros(self.num_states, self.dtype))

    def improve(self, values: Array, policy: Any, margin: Array) -> tuple[Backup, Any]:
        """A backup that keeps `policy` wherever no choice beats it by more than `margin`.

        Also returns the most by which its values fall short of `T values`.
        """
        return self.backup(values), 0.0

    def perturbed(self, turn: Array, size: Array) -> Self:
        """An operator within `size` of this one, that breaks ties differently on each `turn`."""
        return self

    def linearization(self, values: Array) -> Backup:
        """The backup at a fixed point, from which derivatives and probabilities are taken."""
        return self.backup(values)

    def center(self, base: Array) -> Centering:
        """Measure values from as much of `base` as the operator can use: by default, none."""
        return Centering(jnp.zeros_like(base), None, self.roundoff(largest(base))[1])

    def uncentered(self) -> Centering:
        """What `center` gives for a base of 0, with nothing computed."""
        return Centering(np.zeros(self.num_states, self.dtype), None, np.zeros((), self.dtype))

    def roundoff(self, magnitude: Array) -> tuple[Array, Array]:
        """The typical and the largest rounding error of a backup of values up to `magnitude`."""
        depth, dtype = self.profile.depth, magnitude.dtype
        return 2 * depth**0.5 * epsilon(dtype) * magnitude, 3 * roundoff(depth, dtype) * magnitude

    @property
    def error(self) -> Any:
        """A bound on the error of any backup that does not shrink with the values that it reads."""
        return 0.0 if self.centering is None else self.centering.error

    @property
    def base(self) -> Any:
        """What the values that `backup` takes and gives are measured from."""
        return 0.0 if self.centering is None else self.centering.base

    def fingerprint(self) -> tuple[Array, Array]:
        """For each state, a number that identifies the operator, and the size of its terms."""
        values = self.backup(scrambled(self.num_states, self.dtype)).values
        return values, jnp.abs(values) + 2

    @property
    def profile(self) -> Profile:
        """By default, that of a rule that sums over all states."""
        return Profile(self.num_states**2, self.num_states, self.num_states, discounted=True)

    @property
    def sweep_entries(self) -> int:
        """Roughly how many numbers a sweep under one policy reads."""
        return self.profile.entries

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(float)


def stage(function: Callable[..., T], lightly: bool = False) -> Callable[..., T]:
    """Compile a part of a run, which takes the operator first and whose results the host reads."""

    @functools.wraps(function)
    def whole(operator: Operator, *arguments: Any, **static: Any) -> T:
        profile, run = operator.profile, functools.partial(function, **static)
        results = one_kernel_if_small(profile.entries, run, operator, *arguments)
        return replicated(results, profile.mesh)

    return compiled(whole, lightly=lightly)


def scrambled(count: int, dtype: Any) -> Array:
    """Numbers between 1 and 2 with no pattern. Saved fingerprints depend on them."""
    bits = jnp.arange(1, count + 1, dtype=jnp.uint32) * jnp.uint32(2654435761)
    return ((bits ^ (bits >> 15)) * jnp.uint32(2246822519) >> 12).astype(dtype) / 2**20 + 1


class _Jacobian(Chain):
    operator: Operator
    at: Array

    num_states = property(lambda self: self.operator.num_states)
    entries = property(lambda self: self.operator.profile.entries)

    def step(self, values: Array) -> Array:
        direction = values.astype(self.at.dtype)
        change = jax.jvp(lambda at: self.operator.backup(at).values, (self.at,), (direction,))[1]
        return change.astype(values.dtype)

    def expect(self, values: Array) -> Array:
        return self.step(values) / jnp.where(self.stopping < 1, 1 - self.stopping, 1)
