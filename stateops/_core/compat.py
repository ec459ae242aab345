"""All that branches on the version of JAX, and the only use of `jax._src`."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import config as _config
from jax.extend.core import Primitive

_VERSION = jax.__version_info__[:3]

# Older CPU back ends widen a whole bfloat16 buffer to float32 to write one row of it.
CPU_MOVES_BFLOAT16 = _VERSION >= (0, 11, 2)

# The CPU back end compiles a loop into one kernel only if an iteration touches few bytes, and
# otherwise dispatches each operation separately. In older versions the limit is under 1 KiB.
CPU_FUSES_WIDE_LOOPS = _VERSION >= (0, 12)

# The CPU back end schedules a slice of a buffer before a write to it, and writes through a
# reshape. Older ones copy the buffer for both.
CPU_ORDERS_READS = _VERSION >= (0, 12, 2)


@contextlib.contextmanager
def quiet_triton() -> Iterator[None]:
    """Hides the warning, from jax 0.11, that Triton is deprecated: our users didn't choose it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend", DeprecationWarning)
        yield


def with_thread_settings(fun: Callable[[], Any]) -> Callable[[], Any]:
    """`fun` for a new thread, with this one's JAX settings, which key every compilation cache."""
    settings = (x for x in vars(_config).values() if isinstance(x, _config.config_ext.Config))
    values = [(setting, setting.get_local()) for setting in settings]

    def run() -> Any:
        for setting, value in values:
            setting.set_local(value)
        return fun()

    return run


def static_options(fun: Callable[..., Any]) -> dict[str, Any]:
    """The options that give the static arguments of a `jax.jit` function, and none for another."""
    info = getattr(fun, "_jit_info", None)
    return {name: getattr(info, name) for name in ("static_argnums", "static_argnames") if info}


def has_shardings(fun: Callable[..., Any]) -> bool:
    """Whether `fun` is a `jax.jit` function with `in_shardings` or `out_shardings`."""
    info = getattr(fun, "_jit_info", None)
    given = (*info.in_shardings_leaves, *info.out_shardings_leaves) if info else ()
    return any(isinstance(x, jax.sharding.Sharding | jax.P) for x in given)


def is_ref(info: Any) -> bool:
    """Whether an entry of `Lowered.args_info` is a `jax.Ref`."""
    return isinstance(info._aval, jax.ref.AbstractRef)


def result_types(lowered: Any, refs: bool = False) -> list[Any]:
    """The types of the outputs of a program. With `refs`, the final value of each `Ref` follows.

    The public `out_info` raises for a program that has any.
    """
    types = lowered._lowering.compile_args["global_out_avals"]
    return types if refs else types[: lowered.out_tree.num_leaves]


def parameter_numbers(lowered: Any) -> tuple[dict[int, int], int]:
    """The HLO parameter of each argument leaf that wasn't pruned, and the number of parameters.

    Large constants that the function closes over come first. Closed-over `Ref`s come last, and
    aren't counted.
    """
    constants = len(getattr(lowered._lowering, "const_args", ()))
    kept = sorted(lowered._lowering.compile_args["kept_var_idx"])
    return {index - constants: number for number, index in enumerate(kept)}, len(kept)


def in_host_callback() -> bool:
    """Whether this thread is running a callback for a program, which waits for it to return."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(name in ("jax._src.callback", "jax._src.debugging") for name in modules)


def reset_dispatch(jitted: Any) -> None:
    """Lets a `jax.jit` function that has raised back onto the fast path. It compiles nothing anew.

    If the first call with some arguments raises, JAX sends all later ones through Python.
    """
    jitted._clear_cache()


def def_checkify(primitive: Primitive, checked: Callable[..., Any]) -> None:
    """Has `checkify` run `checked(*operands, **params)` in place of `primitive`.

    The public `checkify.debug_check` would do, but its effect takes every call of the enclosing
    `jit` off the fast dispatch path, checked or not.
    """

    def rule(*args: Any, **params: Any) -> Any:
        # Newer versions pass a context before the error.
        at = 0 if isinstance(args[0], _checkify.Error) else 1
        context, (error, enabled, *operands) = args[:at], args[at:]
        if enabled & _checkify.index_checks:
            enabled = enabled | _checkify.user_checks
        jaxpr = jax.make_jaxpr(lambda *xs: checked(*xs, **params))(*operands)
        run: Any = _checkify.checkify_jaxpr
        return run(*context, jaxpr, enabled, error, *operands)

    _checkify.error_checks[primitive] = rule
