"""`adpjax fit`, on a log of steps or on a named problem over several seeds, and `adpjax act`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import adpjax as adp
from adpjax.cli import output
from adpjax.cli.catalogue import Minimize

_MINARI = "minari:"
_NOT_FOR_LOGS = "seeds", "method", "steps", "grid", "episodes"
_READY_MADE = {"car-on-the-hill": "CarOnTheHill", "replacement": "Replacement"}
_SOURCES = (
    "A .csv, .parquet or .npz log, a Minari folder or minari:ID, a gymnax environment, "
    "car-on-the-hill or replacement."
)


def fit(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCES)],
    out: Annotated[
        Path | None,
        typer.Option("--out", "--save", metavar="DIR", help="A folder to write the fit to."),
    ] = None,
    features: Annotated[
        str | None, typer.Option(metavar="A,B", help="The log's columns to learn from.")
    ] = None,
    minimize: Minimize = False,
    plot: output.Plot = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many independent runs.")] = 1,
    seed: Annotated[int, typer.Option(help="The key from which the runs' keys are split.")] = 0,
    method: Annotated[
        Literal["q", "value"],
        typer.Option(help="Fitted Q-iteration on a growing batch, or value iteration."),
    ] = "q",
    discount: Annotated[
        float | None, typer.Option(help="Default: the problem's own, or 0.99 for gymnax.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps that each run may play.")] = 100_000,
    rounds: Annotated[int | None, typer.Option(min=1, help="Rounds of regression.")] = None,
    grid: Annotated[int, typer.Option(min=2, help="Points on each continuous action axis.")] = 5,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes that score each run.")] = 100,
    as_json: output.AsJson = False,
) -> None:
    """Fit a policy with a network, from a log or a named problem.

    \b
    A log needs --discount, and has one row for each step, in either form:
      x,y,action,reward,next_x,next_y,terminated,truncated
      episode,x,y,action,reward,terminated,truncated

    Example: adpjax fit log.csv --discount 0.95 --out fit
    """
    import jax

    output.check_outputs([source], plot=plot)
    if out:
        from adpjax.fitted import storage

        storage.destination(out)
    options = {"progress": output.on_terminal()} | ({"rounds": rounds} if rounds else {})
    key, path = jax.random.key(seed), Path(source)
    if source.startswith(_MINARI) or path.suffix or path.is_file() or (path / "data").is_dir():
        for option in context.command.params:
            if option.name in _NOT_FOR_LOGS and context.params[option.name] != option.default:
                raise ValueError(f"--{option.name} is for named problems, not for logs.")
        if discount is None:
            raise ValueError("A log does not say how to discount: give --discount.")
        with output.busy(f"reading {source}"):
            log = _read_log(source, features, minimize)
        if not as_json:
            print(log)
        result = log.fit(key, discount, **options)
        _check_and_draw(result.fit, plot)
        if out:
            result.save(out)
        _report_log(log, result.fit, out, as_json)
        return
    if features or minimize:
        raise ValueError(f"--features and --minimize are for logs, and {source} is not a file.")
    problem = _named_problem(source, discount, grid)
    solver: Any = adp.fitted_q_iteration if method == "q" else adp.fitted_value_iteration
    training_key, scoring_key = jax.random.split(key)
    keys = jax.random.split(training_key, seeds)
    fits = jax.vmap(lambda key: solver(key, problem, steps=steps, **options))(keys)
    play = jax.vmap(lambda run: adp.rollout_returns(scoring_key, problem, run, episodes=episodes))
    # Without a time limit a plain sum would only measure where the simulation was stopped.
    measure = "total" if problem.time_limit else "discounted"
    scores = getattr(play(fits), measure).mean(1).tolist()
    if out:
        fits.save(out)
    if not as_json:
        print(f"{source}: mean {measure} return over {episodes} episodes")
    _report_runs({"problem": source, "method": method, "measure": measure}, fits, scores, as_json)
    _check_and_draw(fits, plot)


def act(
    folder: Annotated[Path, typer.Argument(metavar="FIT", help="What `fit LOG --out` wrote.")],
    observations: Annotated[
        Path, typer.Argument(help="A .csv, .parquet or .npz table with the log's features.")
    ],
    out: output.Out = None,
    as_json: output.AsJson = False,
) -> None:
    """Add a fit's best action, and its value, to each row of a table.

    Example: adpjax act fit new.csv --out actions.csv
    """
    output.check_outputs([observations], out)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder that `adpjax fit` wrote.")
    with output.busy(f"reading {observations}"):
        saved = adp.io.load(folder)
        if not isinstance(saved, adp.io.NamedFit):
            raise ValueError(f"{folder} was not fitted to a log, so its features have no names.")
        table = saved.act(observations)
    if out:
        adp.io.write_table(out, table)
    if as_json:
        rest = {"out": out} if out else {"actions": output.records(table)}
        output.print_json(rows=len(table), **rest)
    elif out:
        print(f"Wrote {len(table):,} rows to {out}.")
    else:
        output.print_rows(table)


def _read_log(source: str, features: str | None, minimize: bool) -> Any:
    if not source.startswith(_MINARI) and not Path(source).is_dir():
        names = None if features is None else [name.strip() for name in features.split(",")]
        return adp.io.read_log(source, names, minimize=minimize).sorted()
    if features or minimize:
        raise ValueError("--features and --minimize are for tables, not for Minari data sets.")
    return adp.io.read_minari(source.removeprefix(_MINARI))


def _named_problem(name: str, discount: float | None, grid: int) -> Any:
    if name in _READY_MADE:
        problem = getattr(adp.problems, _READY_MADE[name])()
        return problem if discount is None else problem.replace(discount=discount)
    import gymnax

    if name not in gymnax.registered_envs:
        names = ", ".join([*_READY_MADE, *gymnax.registered_envs])
        raise ValueError(f"There is no problem called {name!r}. Choose from {names}.")
    env, params = gymnax.make(name)
    return adp.from_gymnax(env, params, 0.99 if discount is None else discount, actions=grid)


def _check_and_draw(fits: Any, plot: Path | None) -> None:
    from adpjax.fitted.health import ADVICE

    for status in filter(None, map(adp.Status, fits.status.ravel().tolist())):
        subject = "A run" if fits.status.ndim else "The fit"
        raise adp.SolveError(f"{subject} ended as {status.name}. {ADVICE[status]}", status)
    if plot:
        adp.plot.save(plot, adp.plot.learning(fits, output.panels()))


def _report_log(log: Any, fit: Any, out: Path | None, as_json: bool) -> None:
    if not as_json:
        print(f"{fit}\n" + (f"Wrote {out}." if out else "Not saved: use --out DIR."))
        return
    output.print_json(
        transitions=len(log.transitions),
        unfinished_rows=log.unfinished,
        features=log.features,
        ignored_columns=log.ignored,
        actions=log.actions.tolist(),
        status=adp.Status(int(fit.status)).name,
        rounds=int(fit.round),
        residual=output.number(fit.history.residual.tolist()[int(fit.round) - 1]),
        out=out,
    )


def _report_runs(report: dict[str, Any], fits: Any, scores: list[float], as_json: bool) -> None:
    statuses = [adp.Status(code).name for code in fits.status.tolist()]
    summary = adp.fitted.summarize(scores)
    if as_json:
        report |= {"returns": list(map(output.number, scores)), "statuses": statuses}
        for statistic, estimate in summary._asdict().items():
            report[statistic] = {end: output.number(x) for end, x in estimate._asdict().items()}
        output.print_json(**report)
        return
    for run, (score, status) in enumerate(zip(scores, statuses, strict=True)):
        print(f"  run {run:<3} {score:>10.4g}  {status}")
    if len(scores) > 1:
        print(f"mean {summary.mean}, interquartile mean {summary[1]} (95% intervals)")
