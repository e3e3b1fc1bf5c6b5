import os
import subprocess
import sys

import pytest


@pytest.fixture
def launch():
    """Start a script beside the tests in a new process with so many CPU devices."""
    started = []

    def launch(script, *arguments, devices=1):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [
            sys.executable,
            os.path.join(os.path.dirname(__file__), script),
            *map(str, arguments),
        ]
        started.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()
