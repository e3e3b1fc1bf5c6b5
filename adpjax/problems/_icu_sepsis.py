"""ICU-Sepsis, a model of sepsis care estimated from patient records.

The data are by Choudhary, Gupta and Thomas (2024), from their MIT-licensed `icu-sepsis` package.
"""

from importlib import metadata
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from adpjax.mdp.sparse import SparseMDP


class Sepsis(NamedTuple):
    """The ICU-Sepsis model, with the data that come with it."""

    model: SparseMDP
    """716 states and 25 actions. At discount 1, a state's value is the chance of survival."""
    starts: np.ndarray
    """The chance that a patient starts in each state."""
    clinicians: np.ndarray
    """The clinicians' policy, as probabilities [S, A]."""
    features: np.ndarray
    """47 measurements for each state."""


def icu_sepsis(discount: ArrayLike = 1.0) -> Sepsis:
    """Sepsis care, as estimated from patient records. Survival has a reward of 1.

    The data are read from the installed `icu-sepsis` package, which is not imported.

    Args:
        discount: In [0, 1]. At 1, a state's value is the probability of survival.

    Returns:
        A named tuple: the `model`, with S = 716 and A = 25; the initial distribution `starts`, [S];
        the policy of the `clinicians`, [S, A]; and the states' `features`, [S, 47].

    Raises:
        ModuleNotFoundError: If the package is not installed.

    Example:
        >>> adp.problems.icu_sepsis().model.shape
        (716, 25)

    References:
        Choudhary, Gupta and Thomas (2024), ICU-Sepsis: A benchmark MDP built from real medical
        data.
    """
    try:
        # Asking the import system instead would find a user's own icu_sepsis.py first.
        package = metadata.distribution("icu-sepsis")
    except metadata.PackageNotFoundError:
        remedy = "The data are missing. Run `pip install --no-deps icu-sepsis`."
        raise ModuleNotFoundError(remedy) from None
    with np.load(str(package.locate_file("icu_sepsis/envs/assets/dynamics.npz"))) as data:
        transitions = data["tx_mat"]
        matrix = sparse.csr_array(transitions.reshape(-1, len(transitions)))
        # The last three states are death, survival, and the absorbing state that follows both.
        terminal = np.arange(len(transitions)) >= len(transitions) - 3
        model = SparseMDP.from_scipy(matrix, data["r_mat"], discount, terminal=terminal)
        return Sepsis(model, data["d_0"], data["expert_policy"], data["state_cluster_centers"])
