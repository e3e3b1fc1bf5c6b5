"""A slow solve that says when it has checkpointed, and that can die in the middle of a write."""

import os
import signal
import sys

import jax

import adpjax as adp
from adpjax.core.checkpoints import Checkpointer

folder, fate = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
signal.signal(signal.SIGINT, signal.default_int_handler)
save, saves = Checkpointer.save, []


def die_before_the_commit(event, arguments):
    """A file is written in a temporary folder, and committed by renaming it."""
    if event == "os.rename" and len(saves) == 2 and str(arguments[1]).endswith("checkpoint.npz"):
        os.kill(os.getpid(), signal.SIGKILL)


def announced(self, arrays):
    save(self, arrays)
    saves.append(arrays["iterations"])
    print(saves[-1], flush=True)


Checkpointer.save = announced
if fate == "dies writing":
    sys.addaudithook(die_before_the_commit)
model = adp.shard(adp.problems.gridworld(discount=0.9999))
adp.value_iteration(model, tol=1e-6, checkpoint=folder, checkpoint_seconds=0)
