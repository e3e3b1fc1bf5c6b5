"""Run the benchmarks on whatever device JAX finds: `python -m benchmarks [NAME ...]`."""

import os
import subprocess
import sys

# The function to call, and whether it runs in float64.
SUITE = {
    "tables": ("tables.main", True),
    "first-call": ("first_call.main", True),
    "shapes": ("tables.other_shapes", True),
    "backups": ("backups.main", True),
    "scale": ("scale.main", True),
    "convergence": ("convergence.main", True),
    "interfaces": ("interfaces.main", True),
    "precisions": ("interfaces.precisions", True),
    "inventory": ("inventory.main", True),
    "mdpax-solvers": ("inventory.all_solvers", True),
    "millions": ("inventory.millions", True),
    "savings": ("savings.main", True),
    "gradients": ("gradients.main", True),
    "fitted-quality": ("fitted_quality.main", False),
    "fitted-peers": ("fitted_speed.beside_peers", False),
    "fitted-seeds": ("fitted_speed.over_seeds", False),
    "files": ("files.main", True),
}


def main(names):
    if unknown := set(names) - SUITE.keys():
        sys.exit(f"There is no benchmark called {min(unknown)}. There are: {', '.join(SUITE)}.")
    # Contenders in different processes share one GPU, so none may reserve most of its memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for name in names or SUITE:
        # A process for each, so that none finds another's programs compiled or its memory in use.
        entry, x64 = SUITE[name]
        code = (
            f"import jax; jax.config.update('jax_enable_x64', {x64}); "
            f"import benchmarks.{entry.split('.')[0]}; benchmarks.{entry}()"
        )
        subprocess.run([sys.executable, "-c", code], check=True, env=environment)


if __name__ == "__main__":
    main(sys.argv[1:])
