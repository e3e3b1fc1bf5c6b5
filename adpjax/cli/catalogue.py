"""The problems that `solve` and `compare` take, from files or by name."""

from pathlib import Path
from typing import Annotated, Any

import typer

import adpjax as adp
from adpjax.cli.output import busy


def _key() -> Any:
    import jax

    return jax.random.key(0)


PROBLEMS: dict[str, Any] = {
    "gridworld": lambda **options: adp.problems.gridworld(**options),
    "forest": lambda **options: adp.problems.forest(**options),
    "gambler": lambda **options: adp.problems.gambler(**options),
    "car-rental": lambda **options: adp.problems.car_rental(**options),
    "garnet": lambda **options: adp.problems.garnet(_key(), 10_000, **options),
    "maze": lambda **options: adp.problems.maze(_key(), 100, **options),
    "tandem": lambda **options: adp.problems.tandem(100, **options),
    "stock": lambda **options: adp.problems.stock(**options),
    "icu-sepsis": lambda **options: adp.problems.icu_sepsis(**options).model,
    "perishable-inventory": lambda **options: adp.problems.PerishableInventory(**options),
    "savings": lambda **options: adp.problems.Savings(**options),
    "bus-engine": lambda **options: adp.problems.BusEngine(**options),
}
_TEMPERATURES = {"bus-engine": 1.0}

_SOURCES = f"A .csv, .parquet or .npz file, or one of: {', '.join(PROBLEMS)}."
Source = Annotated[str, typer.Argument(metavar="MODEL", help=_SOURCES)]
Discount = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Needed for a table. Named problems have their own."),
]
Tol = Annotated[float | None, typer.Option(min=0, help="The error bound to reach.")]
Minimize = Annotated[bool, typer.Option("--minimize", help="The file's rewards are costs.")]
Rewards = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="mdpsolver's rewards. MODEL is then its transitions."),
]


def open_problem(
    source: str, discount: float | None, minimize: bool, rewards: Path | None
) -> tuple[Any, float | None]:
    """A problem in float64, from a file or by name, and the temperature that it is meant for."""
    import jax

    jax.config.update("jax_enable_x64", True)
    name, path = source.lower().replace("_", "-"), Path(source)
    if name in PROBLEMS and not path.is_file():
        if minimize or rewards:
            raise ValueError(f"--minimize and --rewards are for files, and {source} is not one.")
        options = {} if discount is None else {"discount": discount}
        return PROBLEMS[name](**options), _TEMPERATURES.get(name)
    if not path.suffix and not path.exists():
        raise ValueError(f"There is no file or problem {source!r}. Try {', '.join(PROBLEMS)}.")
    with busy(f"reading {source}"):
        if rewards is None:
            return adp.io.read_model(source, discount, minimize=minimize), None
        if discount is None:
            raise ValueError("mdpsolver's files do not say how to discount: give --discount.")
        return adp.io.read_mdpsolver(source, rewards, discount, minimize=minimize), None
