"""The names of columns, and the other ways in which people write them."""

import re
from typing import Any

_ALIASES = {
    "state": ["states", "from_state", "state_from", "current_state"],
    "action": ["actions"],
    "next_state": ["next_states", "to_state", "state_to", "state_next"],
    "probability": ["probabilities", "prob"],
    "reward": ["rewards"],
    "cost": ["costs"],
    "terminated": ["terminal", "terminals", "termination", "terminations", "is_terminal"],
    "truncated": ["truncation", "truncations", "timeout", "timeouts"],
    "done": ["dones", "is_done"],
    "episode": ["episodes", "episode_id", "episode_ids", "trajectory", "trajectory_id"],
    "step": ["timestep"],
}


def plain(header: str) -> str:
    """A header without its letter case and the marks between its words."""
    return re.sub(r"[\s_.-]+", "", header).casefold()


_MEANINGS = {plain(alias): plain(name) for name, aliases in _ALIASES.items() for alias in aliases}


def meaning(header: str) -> str:
    """What all the spellings of one column have in common."""
    return _MEANINGS.get(plain(header), plain(header))


def some(names: Any, most: int = 8) -> str:
    """The first few names, for a summary."""
    return ", ".join(map(str, names[:most])) + ", ..." * (len(names) > most)
