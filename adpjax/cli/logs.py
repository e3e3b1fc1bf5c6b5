"""`adpjax fit` on a file of logged steps, and `adpjax act`. Named problems go on to `fit.py`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

import adpjax as adp
from adpjax.cli import output
from adpjax.cli.catalogue import Minimize
from adpjax.cli.fit import fit as fit_problem

_MINARI = "minari:"
_FOR_PROBLEMS = inspect.signature(fit_problem).parameters
_FOR_LOGS_TOO = "discount", "seed", "rounds", "as_json"


def fit(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A .csv, .parquet or .npz log, a Minari folder or minari:ID, a gymnax "
            "environment, car-on-the-hill or replacement.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "--save", metavar="DIR", help="A folder to write the fit to."),
    ] = None,
    features: Annotated[
        str | None, typer.Option(metavar="A,B", help="The log's columns to learn from.")
    ] = None,
    minimize: Minimize = False,
    plot: output.Plot = None,
    **options: Any,
) -> None:
    """Fit a policy with a network, from a log or a named problem.

    \b
    A log needs --discount, and has one row for each step, in either form:
      x,y,action,reward,next_x,next_y,terminated,truncated
      episode,x,y,action,reward,terminated,truncated

    Example: adpjax fit log.csv --discount 0.95 --out fit
    """
    output.check_outputs([source], plot=plot)
    if out:
        from adpjax.fitted import storage

        storage.destination(out)
    path = Path(source)
    if source.startswith(_MINARI) or path.suffix or path.is_file() or (path / "data").is_dir():
        for name, value in options.items():
            if name not in _FOR_LOGS_TOO and value != _FOR_PROBLEMS[name].default:
                raise ValueError(f"--{name.replace('_', '-')} is for named problems, not for logs.")
        shared = {name: options[name] for name in _FOR_LOGS_TOO}
        _fit_log(source, out, features, minimize, plot, **shared)
    elif features or minimize:
        raise ValueError(f"--features and --minimize are for logs, and {source} is not a file.")
    else:
        _draw(plot, fit_problem(source, save=out, **options))


# Typer reads the signature, which takes the options of named problems from where they are defined.
fit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *list(inspect.signature(fit).parameters.values())[:-1],
        *(option for name, option in _FOR_PROBLEMS.items() if name not in ("name", "save")),
    ]
)
fit.__annotations__ = {n: p.annotation for n, p in inspect.signature(fit).parameters.items()}


def act(
    folder: Annotated[Path, typer.Argument(metavar="FIT", help="What `fit LOG --out` wrote.")],
    observations: Annotated[
        Path, typer.Argument(help="A .csv, .parquet or .npz table with the log's features.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the table: .csv, .tsv or .parquet."),
    ] = None,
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
        output.print_json({"rows": len(table), **rest})
    elif out:
        print(f"Wrote {len(table):,} rows to {out}.")
    else:
        output.print_rows(table)


def _fit_log(
    source: str,
    out: Path | None,
    features: str | None,
    minimize: bool,
    plot: Path | None,
    *,
    discount: float | None,
    seed: int,
    rounds: int | None,
    as_json: bool,
) -> None:
    if discount is None:
        raise ValueError("A log does not say how to discount: give --discount.")
    import jax

    from adpjax.fitted.health import ADVICE

    with output.busy(f"reading {source}"):
        log = _read(source, features, minimize)
    if not as_json:
        print(log)
    settings = {"rounds": rounds} if rounds else {}
    result = log.fit(jax.random.key(seed), discount, progress=output.on_terminal(), **settings)
    if status := adp.Status(int(result.fit.status)):
        raise adp.SolveError(f"The fit ended as {status.name}. {ADVICE[status]}", status)
    _draw(plot, result)
    if out:
        result.save(out)
    if not as_json:
        print(f"{result.fit}\n" + (f"Wrote {out}." if out else "Not saved: use --out DIR."))
        return
    report = {
        "transitions": len(log.transitions),
        "unfinished_rows": log.unfinished,
        "features": log.features,
        "ignored_columns": log.ignored,
        "actions": log.actions.tolist(),
        "status": status.name,
        "rounds": int(result.fit.round),
        "residual": output.number(result.fit.history.residual[result.fit.round - 1]),
    }
    output.print_json(report | {"out": out})


def _read(source: str, features: str | None, minimize: bool) -> Any:
    if not source.startswith(_MINARI) and not Path(source).is_dir():
        names = None if features is None else [name.strip() for name in features.split(",")]
        return adp.io.read_log(source, names, minimize=minimize).sorted()
    if features or minimize:
        raise ValueError("--features and --minimize are for tables, not for Minari data sets.")
    return adp.io.read_minari(source.removeprefix(_MINARI))


def _draw(plot: Path | None, fits: Any) -> None:
    if plot:
        adp.plot.save(plot, adp.plot.learning(fits, output.panels()))
