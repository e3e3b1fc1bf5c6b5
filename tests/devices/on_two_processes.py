"""One of two processes that solve a problem together."""

import json
import sys

import jax
import numpy as np

import adpjax as adp

port, rank, folder = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)

report = {}
for name, source in [
    ("problem", adp.problems.PerishableInventory()),
    ("table", adp.problems.forest(101)),
]:
    model = adp.shard(source)
    solution = adp.solve(model, checkpoint=f"{folder}/{name}")
    table = model.blocks.probabilities
    report[name] = {
        "values": np.asarray(solution.values).tolist(),
        "bound": float(solution.error_bound),
        "iterations": int(solution.iterations),
        "share": sum(part.data.nbytes for part in table.addressable_shards) / table.nbytes,
    }
print(json.dumps(report))
