import json
import socket

import numpy as np
import pytest

import adpjax as adp


@pytest.mark.parametrize("check", ["tables", "problems", "memory_and_traffic", "sweeps"])
def test_three_devices(check, launch):
    assert launch("on_three_devices.py", check, devices=3).wait(600) == 0


def test_two_processes(launch, tmp_path, x64):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [launch("on_two_processes.py", port, rank, tmp_path) for rank in range(2)]
    first, second = (
        json.loads(process.communicate(timeout=600)[0].splitlines()[-1]) for process in processes
    )
    assert first == second
    for name, source in [
        ("problem", adp.problems.PerishableInventory()),
        ("table", adp.problems.forest(101)),
    ]:
        alone = adp.solve(source)
        assert (
            np.abs(alone.values - np.array(first[name]["values"])).max()
            <= alone.error_bound + first[name]["bound"]
        )
        assert first[name]["share"] == 0.5


def test_what_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GiB.*shard"):
        adp.solve(adp.problems.PerishableInventory(life=11))
    with pytest.raises(MemoryError, match=r"`transitions` needs about.*SparseMDP"):
        adp.DenseMDP(np.broadcast_to(1e-6, (10**6, 2, 10**6)), 0, 0.9)
