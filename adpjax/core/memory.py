"""How much memory a device has, so that what cannot fit is refused before it is allocated."""

import functools

import jax
import psutil


@functools.cache
def capacity() -> int:
    """The bytes of one device. The CPU devices of a process share the machine's memory."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return (
        statistics.get("bytes_limit") or psutil.virtual_memory().total // jax.local_device_count()
    )


def require(needed: float, subject: str, remedy: str) -> None:
    if needed > capacity():
        raise MemoryError(
            f"{subject} needs about {needed / 2**30:,.1f} GiB, and a device has "
            f"{capacity() / 2**30:,.1f} GiB. {remedy}"
        )


def require_for_solve(states: int, actions: int, devices: int = 1) -> None:
    """What a solve needs even with no table stored: three arrays [S, A], and a dozen [S]."""
    numbers = states * (3 * actions / devices + 12)
    require(
        numbers * jax.dtypes.canonicalize_dtype(float).itemsize,
        f"Solving for {states:,} states and {actions:,} actions",
        "Use coarser spaces, more devices with `adpjax.shard`, or `adpjax.fitted_value_iteration`.",
    )
