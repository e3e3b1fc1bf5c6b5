"""Compiling: which programs are kept, for which platform, and in how many kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from adpjax.core.tracing import is_traced, namespace

T = TypeVar("T")

_MOST_PROGRAMS = 96
"""Each holds up to some hundreds of memory mappings, and Linux ends a process at 65,530."""

_MOST_ENTRIES = 2**16
_LARGEST_INPUT = 2**18

_FIT_IN_ONE_KERNEL = frozenset(
    """
    abs add add_any and argmax argmin bitcast_convert_type broadcast_in_dim clamp cond
    convert_element_type copy copy_p custom_jvp_call div dynamic_slice eq exp
    gather ge gt integer_pow iota is_finite jit le log lt max min mul name ne neg not
    optimization_barrier or platform_index pow reduce reduce_and reduce_or reduce_precision rem
    reshape rev scan select_n sign slice sqrt square squeeze stop_gradient sub transpose while
    """.split()  # noqa: SIM905
)
"""Scatters, sorts, products of two matrices and plain sums do not: XLA has libraries for them."""


class _Context(threading.local):
    plain = False
    """Whether the trace in progress is of a plain call, and so for the default backend."""
    nested = False
    """Whether it is that of a `compiled` function."""
    in_kernel = False
    """Whether it is within `one_kernel`, whose tag XLA cannot nest."""


_context = _Context()


def compiled(function: Callable[..., T], *, lightly: bool = False) -> Callable[..., T]:
    """`jax.jit`, except that the programs for the least recently used shapes are let go.

    Positional arguments are traced, and keyword arguments are static. `lightly` asks a CPU for
    less optimising in a plain call, which suits a long program of simple loops.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        if _context.nested:
            return function(*arguments, **static)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        plain = not is_traced(leaves)
        key = function, structure, shapes, tuple(static.items()), plain, lightly
        return _program(*key)(*leaves)

    return call


def on_host_or_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, unless every argument is on the host, where NumPy runs it at once."""
    program = compiled(function)

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        if namespace(arguments) is not np:
            return program(*arguments, **static)
        with np.errstate(all="ignore"):
            return function(*arguments, **static)

    return call


def programs_made() -> int:
    """A count that rises whenever a `compiled` function meets new shapes."""
    return _program.cache_info().misses


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    function: Callable, structure: Any, shapes: Any, static: Any, plain: bool, lightly: bool
) -> Any:
    def on_leaves(*leaves: Any) -> Any:
        _context.plain, _context.nested = plain, True
        try:
            return function(*jax.tree.unflatten(structure, leaves), **dict(static))
        finally:
            _context.plain = _context.nested = False

    on_leaves.__name__ = function.__name__
    options = {"xla_backend_optimization_level": 1} if lightly and plain and on_cpu() else None
    return jax.jit(on_leaves, compiler_options=options)


def on_cpu() -> bool:
    """For choices that affect speed alone, and so may be wrong in a program that is exported."""
    return jax.default_backend() == "cpu"


def in_plain_call() -> bool:
    """Whether the code that is running, or being traced, is outside any user's transformation."""
    return _context.plain if _context.nested else not is_traced()


def in_one_kernel() -> bool:
    """Whether the code that is being traced is meant for `one_kernel`."""
    return _context.in_kernel


def by_platform(*arguments: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    """`lax.platform_dependent`, which traces only one form where the platform is known."""
    if _context.plain and on_cpu():
        return cpu(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=default)


def one_kernel(function: Callable[..., T], *arguments: Any, batchable: bool = True) -> T:
    """Call a function, which a CPU then runs as one single-threaded kernel if it can.

    Each kernel costs about 10 ms to compile, and XLA would make one for nearly every number that
    the function returns. The request is a tag that XLA does not promise to keep, and no result
    depends on it. More fits if the call is not `batchable`: sure never to be `vmap`ped.
    """
    # With several devices, XLA might have to put communication into the kernel.
    if _context.in_kernel or not (is_traced() and on_cpu() and jax.device_count() == 1):
        return function(*arguments)
    _context.in_kernel = True
    try:
        traced, like = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    finally:
        _context.in_kernel = False
    if not _fits(traced.jaxpr, batchable) or any(x.size > _LARGEST_INPUT for x in traced.consts):
        return function(*arguments)  # Its parts may still fit.

    # XLA aborts if a parameter of the kernel turns out to be unused. So each is a result too, and
    # barriers keep XLA from replacing it by a constant or from pruning that result.
    @jax.jit
    def kernel(inputs: list[Any]) -> Any:
        return jax.core.eval_jaxpr(traced.jaxpr, inputs), lax.optimization_barrier(inputs)

    results = kernel(lax.optimization_barrier(traced.consts))
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(like), lax.optimization_barrier(results)[0])


def one_kernel_if_small(entries: float, function: Callable[..., T], *arguments: Any) -> T:
    """`one_kernel` for a whole stage of a run, unless so many `entries` are better in threads."""
    if entries > _MOST_ENTRIES:
        return function(*arguments)
    return one_kernel(function, *arguments, batchable=False)


def _fits(program: Jaxpr, batchable: bool) -> bool:
    for equation in program.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if ("cpu",) in (platforms := equation.params.get("branches_platforms") or ()):
            inner = [inner[platforms.index(("cpu",))]]
        if not (_operation_fits(equation, batchable) and all(_fits(x, batchable) for x in inner)):
            return False
    return True


def _operation_fits(equation: Any, batchable: bool) -> bool:
    match equation.primitive.name:
        case "concatenate" | "pad" | "stack":
            # Long ones compile to masked loads, which stall wherever the next page is not mapped.
            return equation.outvars[0].aval.size <= 64 and not batchable
        case "dynamic_update_slice":
            return not batchable  # It would become a scatter.
        case "dot_general":
            # For a dense table's product with a vector, XLA writes its own loop.
            table, vector = sorted((x.aval.shape for x in equation.invars), key=len, reverse=True)
            square = len(table) > len(vector) == 1 and table[0] == table[-1]
            return square and equation.params["precision"] is not None and not batchable
    return equation.primitive.name in _FIT_IN_ONE_KERNEL
