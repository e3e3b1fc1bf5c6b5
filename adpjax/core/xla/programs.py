"""Compiling: which programs are kept, for which platform, and in how many kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from adpjax.core.tracing import is_traced

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_MOST_PROGRAMS = 96
"""Each holds up to some hundreds of memory mappings, and Linux ends a process at 65,530."""

_FIT_IN_ONE_KERNEL = frozenset(
    """
    abs add add_any and argmax argmin bitcast_convert_type broadcast_in_dim clamp concatenate cond
    convert_element_type copy copy_p custom_jvp_call div dynamic_slice dynamic_update_slice eq exp
    gather ge gt integer_pow iota is_finite jit le log lt max min mul ne neg not
    optimization_barrier or pad platform_index pow reduce reduce_and reduce_or reduce_precision rem
    reshape rev scan select_n sign slice sqrt square squeeze stack stop_gradient sub transpose while
    """.split()  # noqa: SIM905
)
"""Scatters, sorts, products of matrices and plain sums do not: XLA has libraries for them."""


class _Context(threading.local):
    plain = False
    """Whether the trace in progress is of a plain call, and so for the default backend."""
    nested = False
    """Whether it is that of a `compiled` function."""


_context = _Context()


def compiled(function: F) -> F:
    """`jax.jit`, except that the programs for the least recently used shapes are let go.

    Positional arguments are traced, and keyword arguments are static.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        if _context.nested:
            return function(*arguments, **static)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        plain = not is_traced(leaves)
        return _program(function, structure, shapes, tuple(static.items()), plain)(*leaves)

    return cast(F, call)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(function: Callable, structure: Any, shapes: Any, static: Any, plain: bool) -> Any:
    def on_leaves(*leaves: Any) -> Any:
        _context.plain, _context.nested = plain, True
        try:
            return function(*jax.tree.unflatten(structure, leaves), **dict(static))
        finally:
            _context.plain = _context.nested = False

    on_leaves.__name__ = function.__name__
    return jax.jit(on_leaves)


def on_cpu() -> bool:
    """For choices that affect speed alone, and so may be wrong in a program that is exported."""
    return jax.default_backend() == "cpu"


def by_platform(*arguments: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    """`lax.platform_dependent`, which traces only one form where the platform is known."""
    if _context.plain and on_cpu():
        return cpu(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=default)


def one_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function, which a CPU then runs as one single-threaded kernel if it can.

    A loop over small arrays compiles and runs faster so. The request is a tag that XLA does not
    promise to keep, and no result depends on it.
    """
    if not on_cpu():
        return function(*arguments)
    jitted = jax.jit(lambda *arguments: function(*arguments))
    fits = _fits_in_one_kernel(jitted.trace(*arguments).jaxpr.jaxpr)
    result = jitted(*arguments)
    if not fits:
        return result
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


def _fits_in_one_kernel(program: Jaxpr) -> bool:
    for equation in program.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [inner[platforms.index(("cpu",))]] if ("cpu",) in platforms else inner
        if equation.primitive.name not in _FIT_IN_ONE_KERNEL:
            return False
        if not all(map(_fits_in_one_kernel, inner)):
            return False
    return True
