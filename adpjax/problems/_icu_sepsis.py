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
    model: SparseMDP
    """716 states and 25 actions. At discount 1, a state's value is the chance of survival."""
    starts: np.ndarray
    """The chance that a patient starts in each state."""
    clinicians: np.ndarray
    """The clinicians' policy, as probabilities [S, A]."""
    features: np.ndarray
    """47 measurements for each state."""


def icu_sepsis(discount: ArrayLike = 1.0) -> Sepsis:
    """Read the model from the installed `icu-sepsis` package, which is not imported."""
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
