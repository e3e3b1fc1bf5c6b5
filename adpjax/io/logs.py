"""Logged transitions from a table or a Minari data set."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from adpjax.core.status import ModelError
from adpjax.fitted import Transitions, fitted_q_iteration
from adpjax.interop.minari import read_episodes
from adpjax.io.headers import some
from adpjax.io.named_fit import NamedFit
from adpjax.io.sheet import Sheet
from adpjax.io.sources import Source, open_sheet

_NOT_FEATURES = "action", "next_action", "terminated", "truncated", "done", "episode"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Logged transitions with names. `read_log` and `read_minari` make one.

    Attributes:
        transitions: N `Transitions` for the fitted solvers, whose actions index `actions`.
        features: The name of each of the F numbers in an observation.
        actions: The names of the A actions.

    Example:
        >>> import pandas as pd
        >>> steps = pd.DataFrame({"wear": [0.1, 0.9], "action": ["run", "repair"]})
        >>> log = adp.io.read_log(steps.assign(reward=[1.0, -2.0], next_wear=[0.2, 0.0]))
        >>> log.features, log.actions.tolist(), log.transitions.actions.tolist()
        (('wear',), ['run', 'repair'], [0, 1])
    """

    transitions: Transitions
    features: tuple[str, ...]
    actions: pd.Index
    minimize: bool = False
    """Whether the log held costs. The transitions' rewards are then their negatives."""
    unfinished: int = 0
    """The rows left out because they end an episode that goes on, and show no next features."""
    ignored: tuple[str, ...] = ()
    """The columns that were not used."""

    def fit(self, key: Array, discount: ArrayLike, **options: Any) -> NamedFit:
        """Run `fitted_q_iteration`, which takes the `options`, and keep the names with the fit."""
        fit = fitted_q_iteration(key, self.transitions, discount, len(self.actions), **options)
        return NamedFit(fit, self.features, self.actions, self.minimize)

    def sorted(self) -> "Log":
        """With the features in alphabetical order, so that a fit does not depend on the file's."""
        order = np.argsort([name.casefold() for name in self.features], kind="stable")
        columns = "observations", "next_observations"
        moved = {name: np.asarray(getattr(self.transitions, name))[:, order] for name in columns}
        transitions = self.transitions.replace(**jax.device_put(moved))
        features = tuple(self.features[place] for place in order)
        return dataclasses.replace(self, transitions=transitions, features=features)

    def __repr__(self) -> str:
        return (
            f"Log({len(self.transitions):,} transitions; features {some(self.features)}; "
            f"actions {some(self.actions)}"
            + f"; ignored columns {some(self.ignored)}" * bool(self.ignored)
            + f"; last rows without a next one, left out: {self.unfinished}" * bool(self.unfinished)
            + ")"
        )


def read_log(
    source: Source, features: Sequence[str] | None = None, *, minimize: bool = False
) -> Log:
    """Read logged steps from a CSV, Parquet or .npz file, or from a DataFrame.

    A row has features, an action, a reward and the flags terminated and truncated. What came next
    is in a column `next_x` for each feature `x`, or else in the next row of the same `episode`.

    Args:
        source: A path, or a DataFrame.
        features: By default, the columns that have a next one, or else all that have no other use.
        minimize: The rewards are costs, and their column may be called cost.

    Returns:
        A `Log`, whose observations are [N, F], for N transitions and F features.

    Raises:
        ModelError: If the table is not a valid log. The message names the row or column at fault.
        FileNotFoundError: If there is no such file.

    Example:
        >>> import pandas as pd
        >>> steps = pd.DataFrame({"wear": [0.1, 0.9], "action": ["run", "repair"]})
        >>> log = adp.io.read_log(steps.assign(reward=[1.0, -2.0], next_wear=[0.2, 0.0]))
        >>> log
        Log(2 transitions; features wear; actions run, repair)
    """
    sheet = open_sheet(source, ["action", "reward", "cost"][: 2 + minimize])
    action, reward = sheet.require("action", sheet.reward_name(minimize))
    terminated, truncated = _read_flags(sheet)
    step = _step_column(sheet)
    reserved = {reward, step, *map(sheet.find, _NOT_FEATURES)}
    others = [k for k, header in enumerate(sheet.headers) if k not in reserved and _named(header)]
    now, then = _feature_columns(sheet, others, features)
    rewards, *numbers = sheet.numbers(reward, *now, *then)
    action_names, actions = _read_actions(sheet, action)
    for column, cells in zip(now, numbers, strict=False):
        sheet.require_finite(column, cells)
    observations = np.stack(numbers[: len(now)], 1)
    if then:
        for column, cells in zip(then, numbers[len(now) :], strict=True):
            sheet.require_finite(column, cells, needed=~terminated)
        ahead = np.stack(numbers[len(now) :], 1)
        acted = known = np.ones(len(sheet), bool)
    else:
        following = _following_rows(sheet, step)
        # An episode may close with a row that holds only its last observation.
        acted = (actions >= 0) | (following >= 0)
        terminated = terminated | (terminated & ~acted)[following] & (following >= 0)
        following[truncated & acted[following]] = -1
        ahead = np.where(following[:, None] >= 0, observations[following], np.nan)
        known = acted & (terminated | (following >= 0))
        sheet.refuse(~acted & (np.nan_to_num(rewards) != 0), action, "but the row has a reward.")
    sheet.refuse((actions < 0) & acted, action, "but every step needs one.")
    sheet.require_finite(reward, rewards, needed=acted)
    if not known.any():
        raise ModelError(f"{sheet.origin} has no transitions: no episode has a second row.")
    ahead = np.where(np.isfinite(ahead), ahead, observations)
    columns = observations, actions, -rewards if minimize else rewards, ahead, terminated, truncated
    return Log(
        Transitions(*(columns if known.all() else (column[known] for column in columns))),
        tuple(sheet.headers[column] for column in now),
        action_names,
        minimize,
        int((acted & ~known).sum()),
        tuple(sheet.headers[column] for column in sorted({*others} - {*now, *then})),
    )


def read_minari(dataset: Any) -> Log:
    """Read a Minari data set with discrete actions. Nothing is downloaded.

    Arrays of observations keep their shape. Discrete ones become one-hot vectors, and the parts of
    a dictionary or tuple are joined into one vector.

    Args:
        dataset: A `MinariDataset`, the id of a local one, or its folder.

    Returns:
        A `Log`, whose observations are [N, ...], for N transitions.

    Raises:
        ModelError: If it is empty, its actions are not discrete, or its observations not numbers.
        FileNotFoundError: If there is no such data set.
        ModuleNotFoundError: If Minari is needed to open it, and is not installed.

    Example:
        >>> import gymnasium, minari
        >>> env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=3))
        >>> _ = env.reset(seed=0), [env.step(action) for action in (0, 1, 0)]
        >>> len(adp.io.read_minari(env.create_dataset("three-steps-v0")).transitions)
        3
    """
    transitions, actions = read_episodes(dataset)
    size = math.prod(transitions.observations.shape[1:])
    features = tuple(f"observation[{k}]" for k in range(size)) if size > 1 else ("observation",)
    return Log(transitions, features, pd.RangeIndex(actions))


def _named(header: str) -> bool:
    """pandas writes its index as a column without a name, and reads that as 'Unnamed: 0'."""
    return not re.fullmatch(r"(Unnamed: \d+)?", header)


def _read_actions(sheet: Sheet, column: int) -> tuple[pd.Index, np.ndarray]:
    """A typing error would become an action of its own, valued by a row or two."""
    names, (actions,) = sheet.names(column)
    looks = names.astype(str).str.normalize("NFKC").str.casefold()
    looks = looks.str.replace(r"(?s)(.)(\.0*|\x00+)$", r"\1", regex=True)
    if looks.has_duplicates:
        (alike,) = np.nonzero(looks == looks[looks.duplicated()][0])
        rare, *_, usual = sorted(alike, key=lambda action: np.count_nonzero(actions == action))
        sheet.refuse(
            actions == rare, column, f"but other rows have {names[usual]!r}. Use one spelling."
        )
    return names, actions


def _read_flags(sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
    terminated, truncated = map(sheet.optional_flags, ("terminated", "truncated"))
    if terminated is None and (done := sheet.find("done")) is not None:
        if truncated is None:
            raise ModelError(
                f"{sheet.origin} has {sheet.headers[done]!r}, which does not tell a real ending "
                "from a time limit. Rename it 'terminated' if nothing more could be earned after "
                "those rows, or add a column 'truncated'."
            )
        terminated = sheet.flags(done) & ~truncated
    never = np.zeros(len(sheet), bool)
    return never if terminated is None else terminated, never if truncated is None else truncated


def _step_column(sheet: Sheet) -> int | None:
    # A capital T is more likely a feature.
    if (step := sheet.find("step")) is None and "t" in sheet.headers:
        return sheet.headers.index("t")
    return step


def _feature_columns(
    sheet: Sheet, others: list[int], features: Sequence[str] | None
) -> tuple[list[int], list[int]]:
    """The columns of the features, and those of the next features if the table has them."""
    partners = _next_columns(sheet, others)
    if features is not None:
        now = sheet.require(*[features] if isinstance(features, str) else features, exactly=True)
    else:
        now = sorted(partners) or others
        sheet.require(*(sheet.headers[column] for column in now), exactly=True)
        for column in sorted({*others} - {*partners, *partners.values()}):
            if sheet.has_numbers(column) == bool(partners):
                fault = "no partner, as 'x' has 'next_x'" if partners else "no numbers"
                raise ModelError(
                    f"{sheet.origin} has a column {sheet.headers[column]!r} with {fault}. If it is "
                    "not a feature, remove it, or list the features with --features (features=)."
                )
    if not now:
        raise ModelError(f"{sheet.origin} has no columns of features.")
    if partners.keys() >= {*now}:
        return now, [partners[column] for column in now]
    if sheet.find("episode") is None:
        lonely = sheet.headers[next(column for column in now if column not in partners)]
        raise ModelError(
            f"{sheet.origin} does not say what followed each step. Add a column for each next "
            f"feature, such as 'next_{lonely}', or a column 'episode'."
        )
    return now, []


def _next_columns(sheet: Sheet, others: list[int]) -> dict[int, int]:
    """For each column `x`, its `next_x` or `x_next`."""
    partners = {}
    for column in others:
        found = re.fullmatch(r"(?i)next[\s_.-]*(.+)|(.+?)[\s_.-]*next", sheet.headers[column])
        if found and (owner := sheet.find(name := found[1] or found[2], exactly=True)) is not None:
            if owner in partners:
                raise ModelError(f"{sheet.origin} has two next columns for {name!r}. Keep one.")
            partners[owner] = column
    return partners


def _following_rows(sheet: Sheet, step: int | None) -> np.ndarray:
    """The position of the next row of each row's episode, or -1. Episodes may be interleaved."""
    (episode,) = sheet.require("episode")
    if sheet.find("terminated") is None and sheet.find("done") is None:
        raise ModelError(
            f"{sheet.origin} does not say how its episodes end. Add a column 'terminated' that is "
            "true where nothing more can be earned, and false where the log merely stops."
        )
    _, (episodes,) = sheet.names(episode)
    sheet.refuse(episodes < 0, episode, "but every row needs one.")
    if step is None:
        order = np.argsort(episodes, kind="stable")
    else:
        (steps,) = sheet.numbers(step)
        sheet.require_finite(step, steps)
        order = np.lexsort((steps, episodes))
    same = episodes[order[1:]] == episodes[order[:-1]]
    before, after = order[:-1][same], order[1:][same]
    if step is not None and len(before):
        gaps, wrong = steps[after] - steps[before], np.zeros(len(sheet), bool)
        wrong[after] = gaps == 0
        sheet.refuse(wrong, step, "which its episode already has.")
        wrong[after] = gaps > 1.5 * gaps.min()
        sheet.refuse(wrong, step, "but its episode lacks the step before. Start a new one there.")
    following = np.full(len(sheet), -1)
    following[before] = after
    return following
