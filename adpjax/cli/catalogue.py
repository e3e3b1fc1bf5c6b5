"""The ready-made problems and the methods, by the names that the command line uses."""

import enum
from collections.abc import Callable
from typing import Any

import adpjax as adp


def _key() -> Any:
    import jax

    return jax.random.key(0)


PROBLEMS: dict[str, Callable[..., Any]] = {
    "gridworld": lambda **options: adp.problems.gridworld(**options),
    "forest": lambda **options: adp.problems.forest(**options),
    "gambler": lambda **options: adp.problems.gambler(**options),
    "car-rental": lambda **options: adp.problems.car_rental(**options),
    "garnet": lambda **options: adp.problems.garnet(_key(), 10_000, **options),
    "maze": lambda **options: adp.problems.maze(_key(), 100, **options),
    "tandem": lambda **options: adp.problems.tandem(100, **options),
    "stock": lambda **options: adp.problems.stock(**options),
    "icu-sepsis": lambda **options: adp.problems.icu_sepsis(**options).model,
}


class Method(enum.StrEnum):
    AUTO = "auto"
    VALUE = "value"
    POLICY = "policy"
    MODIFIED = "modified"

    @property
    def solver(self) -> Callable[..., Any]:
        return {
            Method.AUTO: adp.solve,
            Method.VALUE: adp.value_iteration,
            Method.POLICY: adp.policy_iteration,
            Method.MODIFIED: adp.modified_policy_iteration,
        }[self]


def ready_made(name: str, discount: float | None) -> Any:
    """Build a problem by name, in float64."""
    build = PROBLEMS.get(name.lower().replace("_", "-"))
    if build is None:
        raise ValueError(f"There is no problem called {name!r}. Try {', '.join(PROBLEMS)}.")
    use_float64()
    return build() if discount is None else build(discount=discount)


def use_float64() -> None:
    import jax

    jax.config.update("jax_enable_x64", True)
