"""Three seeds of a fit. As a script, it says when it has checkpointed."""

import sys

import jax
import numpy as np

import adpjax as adp
from adpjax.core.checkpoints import Checkpointer

ROUNDS = 60


def fit(**options):
    here, there = np.random.default_rng(0).random((2, 64, 2))
    data = adp.Transitions(here, np.arange(64) % 2, here[:, 0], there, np.zeros(64, bool))
    keys = jax.random.split(jax.random.key(0), 3)
    return adp.fitted_q_iteration(
        keys,
        data,
        0.5,
        network=adp.fitted.MLP((4,)),
        rounds=ROUNDS,
        updates=2,
        batch_size=16,
        **options,
    )


if __name__ == "__main__":
    save = Checkpointer.save
    Checkpointer.save = lambda self, arrays: (save(self, arrays), print("saved", flush=True))
    fit(checkpoint=sys.argv[1], checkpoint_seconds=0)
