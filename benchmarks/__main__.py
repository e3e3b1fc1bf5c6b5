"""Run the benchmarks on whatever device JAX finds: `python -m benchmarks [NAME ...]`."""

import subprocess
import sys

# The function to call, and whether it runs in float64.
SUITE = {
    "tables": ("tables.main", True),
    "shapes": ("tables.other_shapes", True),
    "backups": ("backups.main", True),
    "scale": ("scale.main", True),
    "convergence": ("convergence.main", True),
    "interfaces": ("interfaces.main", True),
    "functions": ("functions.main", True),
    "fitted-quality": ("fitted_quality.main", False),
    "fitted-speed": ("fitted_speed.main", False),
    "files": ("files.main", False),
}


def main(names):
    if unknown := set(names) - SUITE.keys():
        sys.exit(f"There is no benchmark called {min(unknown)}. There are: {', '.join(SUITE)}.")
    for name in names or SUITE:
        # A process for each, so that none finds another's programs compiled or its memory in use.
        entry, x64 = SUITE[name]
        code = (
            f"import jax; jax.config.update('jax_enable_x64', {x64}); "
            f"import benchmarks.{entry.split('.')[0]}; benchmarks.{entry}()"
        )
        subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
