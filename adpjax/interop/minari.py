"""Logged transitions from a Minari data set."""

from pathlib import Path
from typing import Any

import numpy as np

from adpjax.core.status import ModelError
from adpjax.fitted import Transitions


def read_episodes(dataset: Any) -> tuple[Transitions, range]:
    """The steps of all episodes, and the actions that their numbers stand for."""
    if not hasattr(dataset, "iterate_episodes"):
        dataset = _open(dataset)
    space = dataset.action_space
    if type(space).__name__ != "Discrete":
        raise ModelError(f"Fitted Q-iteration needs discrete actions, but these are {space}.")
    parts = []
    for episode in dataset.iterate_episodes():
        seen = _observations(dataset.observation_space, episode.observations)
        actions = np.ravel(episode.actions) - space.start
        flags = episode.terminations, episode.truncations
        parts.append((seen[:-1], actions, episode.rewards, seen[1:], *flags))
    if not parts:
        raise ModelError("The data set has no episodes.")
    transitions = Transitions(*map(np.concatenate, zip(*parts, strict=True)))
    return transitions, range(space.start, space.start + space.n)


def _open(name: Any) -> Any:
    try:
        import minari
    except ModuleNotFoundError:
        raise ModuleNotFoundError("This needs Minari: pip install 'minari[hdf5]'") from None

    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            return minari.load_dataset(str(name), download=False)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"There is no local data set {name}. Get it with `minari download {name}`."
            ) from None
    for data in folder / "data", folder:
        if (data / "metadata.json").is_file():
            return minari.MinariDataset(data)
    raise FileNotFoundError(f"{folder} is not a Minari data set: it has no data/metadata.json.")


def _observations(space: Any, steps: Any) -> np.ndarray:
    match type(space).__name__:
        case "Box" | "MultiBinary" | "MultiDiscrete":
            return np.asarray(steps)
        case "Discrete":
            return np.equal.outer(np.ravel(steps) - space.start, range(space.n)).astype(np.float32)
        case "Dict" | "Tuple":
            keys = space.spaces if isinstance(space.spaces, dict) else range(len(space.spaces))
            parts = (_observations(space[key], steps[key]) for key in keys)
            return np.hstack([part.reshape(len(part), -1) for part in parts])
    raise ModelError(f"Observations must be numbers, but these are {space}.")
