"""`adpjax fit`: train on a named problem over several seeds, and report the returns."""

import enum
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from adpjax.modeling.problem import Problem


class Method(enum.StrEnum):
    Q = "q"
    VALUE = "value"


def fit(
    name: Annotated[
        str, typer.Argument(help="A gymnax environment, car-on-the-hill or replacement.")
    ],
    seeds: Annotated[int, typer.Option(min=1, help="How many independent runs.")] = 1,
    seed: Annotated[int, typer.Option(help="The key from which the runs' keys are split.")] = 0,
    method: Annotated[
        Method, typer.Option(help="Fitted Q-iteration on a growing batch, or value iteration.")
    ] = Method.Q,
    discount: Annotated[
        float | None, typer.Option(help="Default: the problem's own, or 0.99 for gymnax.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps that each run may play.")] = 100_000,
    rounds: Annotated[int | None, typer.Option(min=1, help="Rounds of regression.")] = None,
    grid: Annotated[int, typer.Option(min=2, help="Points on each continuous action axis.")] = 5,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes that score each run.")] = 100,
    save: Annotated[Path | None, typer.Option(help="A folder to write the fits to.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> Any:
    """Fit a policy with a network, and report its mean return."""
    import jax

    import adpjax as adp
    from adpjax.fitted.health import ADVICE

    problem = _problem(name, discount, grid)
    solver: Any = adp.fitted_q_iteration if method is Method.Q else adp.fitted_value_iteration
    options = {"steps": steps, "progress": sys.stderr.isatty()} | (
        {"rounds": rounds} if rounds else {}
    )
    training_key, scoring_key = jax.random.split(jax.random.key(seed))
    keys = jax.random.split(training_key, seeds)
    fits = jax.vmap(lambda key: solver(key, problem, **options))(keys)
    returns = jax.vmap(lambda f: adp.rollout_returns(scoring_key, problem, f, episodes=episodes))(
        fits
    )
    if save:
        fits.save(save)

    # Without a time limit a plain sum would only measure where the simulation was stopped.
    measure = "total" if problem.time_limit else "discounted"
    scores = getattr(returns, measure).mean(1).tolist()
    statuses = [adp.Status(code) for code in fits.status.tolist()]
    summary = adp.fitted.summarize(scores)
    if as_json:
        report: dict[str, Any] = {
            "problem": name,
            "method": method,
            "measure": measure,
            "returns": [_number(score) for score in scores],
            "statuses": [status.name for status in statuses],
        }
        for statistic, estimate in summary._asdict().items():
            report[statistic] = {end: _number(x) for end, x in estimate._asdict().items()}
        typer.echo(json.dumps(report))
    else:
        typer.echo(f"{name}: mean {measure} return over {episodes} episodes")
        for run, (score, status) in enumerate(zip(scores, statuses, strict=True)):
            typer.echo(f"  run {run:<3} {score:>10.4g}  {status.name}")
        if seeds > 1:
            typer.echo(f"mean {summary.mean}, interquartile mean {summary[1]} (95% intervals)")
    if failures := [status for status in statuses if status]:
        raise adp.SolveError(
            f"A run ended as {failures[0].name}. {ADVICE[failures[0]]}", failures[0]
        )
    return fits


def _problem(name: str, discount: float | None, grid: int) -> "Problem":
    import gymnax

    import adpjax as adp

    ready_made = {
        "car-on-the-hill": adp.problems.CarOnTheHill,
        "replacement": adp.problems.Replacement,
    }
    if name in ready_made:
        return ready_made[name]() if discount is None else ready_made[name](discount=discount)
    if name not in gymnax.registered_envs:
        names = ", ".join([*ready_made, *gymnax.registered_envs])
        raise ValueError(f"There is no problem called {name!r}. Choose from {names}.")
    env, params = gymnax.make(name)
    return adp.from_gymnax(env, params, 0.99 if discount is None else discount, actions=grid)


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
