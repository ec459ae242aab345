"""All that depends on the version of JAX's Python API, and the only use of `jax._src`."""

import contextlib
import copy
import functools
import importlib
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

import jax
from jax import Array
from jax.extend import core as _extend_core
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad as public_ad
from jax.interpreters import batching, mlir
from jax.stages import ArgInfo, Lowered, Traced
from jax.tree_util import PyTreeDef

from stateops._core.primitives import BatchAxes
from stateops._core.types import Params, Result, Shape

_VERSION = jax.__version_info__[:3]

# JAX has a public way to define a call primitive, and describes a `scan`'s operands by trees.
_PUBLIC_CALLS = hasattr(_extend_core, "register_call_primitive_rules")

# Pallas hands a Triton kernel to XLA. The versions in between compile and launch it themselves, and
# refuse a card that isn't in their table.
XLA_COMPILES_TRITON = not (0, 11, 0) <= _VERSION < (0, 11, 2)


@functools.cache
def _private(module: str) -> ModuleType:
    """A module of `jax._src`. It is looked up late, so one that moves breaks only its users."""
    return importlib.import_module(f"jax._src.{module}")


@contextlib.contextmanager
def _optional(loss: str) -> Iterator[None]:
    """For a rule that is registered on import, which must still succeed if JAX has moved a name."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"stateops doesn't know jax {jax.__version__} ({error}), so {loss}. Upgrade stateops.",
            RuntimeWarning,
            stacklevel=3,
        )


@contextlib.contextmanager
def quiet_triton() -> Iterator[None]:
    """Hides the warning, from jax 0.11, that Triton is deprecated: our users didn't choose it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend", DeprecationWarning)
        yield


def mosaic_gpu_knows_ampere() -> bool:
    """Whether Mosaic GPU would compile for an Ampere card now. If unsure, it assumes Hopper."""
    if _VERSION < (0, 11, 2):
        return False
    return importlib.import_module("jax.experimental.mosaic.gpu.utils")._infer_arch()[0] == 8


def mosaic_gpu_load(ref: jax.Ref) -> Array:
    """All of a ref to global memory, for any layout. Older versions of `load` need an index."""
    load = importlib.import_module("jax.experimental.pallas.mosaic_gpu").load
    if _VERSION < (0, 11, 2):
        return load(ref, (), optimized=False)
    return load(ref, optimized=False)


def mosaic_gpu_store(ref: jax.Ref, value: Array) -> None:
    """Fills a ref to global memory from any layout. Newer versions do that only if told to."""
    if _VERSION < (0, 12):
        ref[...] = value
    else:
        store = importlib.import_module("jax.experimental.pallas.mosaic_gpu").store
        store(ref, value, optimized=False)


def mosaic_gpu_layout(
    tiles: Sequence[Shape], warp_dims: tuple[int, ...], lane_dims: tuple[int, ...]
) -> Any:
    """A tiled layout with vectors on its last axis. Pallas itself refuses tiles of size 1."""
    plgpu = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    arrays = importlib.import_module("jax.experimental.mosaic.gpu.fragmented_array")
    vector_dim = -1
    found = arrays.TiledLayout(
        plgpu.Tiling(tiles), warp_dims, lane_dims, vector_dim, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(found.tiling, found.warp_dims, found.lane_dims, found.vector_dim)


def lowers_for_export(options: Mapping[str, object]) -> bool:
    """Whether these options of `Traced.lower` come from `jax.export`."""
    return getattr(options.get("_private_parameters"), "for_export", False)


def with_a_device(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """The context of a lowering rule, in which a program for one device can call cuDNN.

    JAX names the devices only if it saw that call while tracing. Here it just counts them.
    """
    axes = ctx.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices > 1:
        return ctx
    axes = mlir.ShardingContext(1, (jax.local_devices()[0],), axes.abstract_mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def static_options(fun: Callable[..., object]) -> dict[str, Any]:
    """The options that give the static arguments of a `jax.jit` function, and none for another."""
    info = getattr(fun, "_jit_info", None)
    if not info:
        return {}
    return {"static_argnums": info.static_argnums, "static_argnames": info.static_argnames}


def has_shardings(fun: Callable[..., object]) -> bool:
    """Whether `fun` is a `jax.jit` function with `in_shardings` or `out_shardings`."""
    info = getattr(fun, "_jit_info", None)
    if not info:
        return False
    given = *info.in_shardings_leaves, *info.out_shardings_leaves
    return any(isinstance(x, jax.sharding.Sharding | jax.P) for x in given)


def is_ref(info: ArgInfo) -> bool:
    """Whether an entry of `Lowered.args_info` is a `jax.Ref`."""
    return isinstance(info._aval, jax.ref.AbstractRef)


def result_types(lowered: Lowered, refs: bool = False) -> list[jax.core.ShapedArray]:
    """The types of the outputs of a program. With `refs`, the final value of each `Ref` follows.

    The public `out_info` raises for a program that has any.
    """
    types = _computation(lowered).compile_args["global_out_avals"]
    if refs:
        return types
    outputs: PyTreeDef = lowered.out_tree
    return types[: outputs.num_leaves]


def _computation(lowered: Lowered) -> Any:
    """The private object behind `lowered`, which has more than its declared type."""
    return lowered._lowering


def parameter_numbers(lowered: Lowered) -> tuple[dict[int, int], int]:
    """The HLO parameter of each argument leaf that wasn't pruned, and the number of parameters.

    Large constants that the function closes over come first. Closed-over `Ref`s come last, and
    aren't counted.
    """
    constants = len(getattr(_computation(lowered), "const_args", ()))
    kept = sorted(_computation(lowered).compile_args["kept_var_idx"])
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


def def_accumulating_transpose(primitive: Primitive, add_into: Callable[..., Array]) -> None:
    """Transposes `primitive(x, *rest)` as `add_into(total, cotangent, *rest)`.

    `total` is the cotangent of `x` so far. A public transpose rule can only return a whole array,
    which JAX then adds to that.
    """

    def whole(
        cotangent: Array | public_ad.Zero, x: public_ad.UndefinedPrimal, *rest: Array
    ) -> list[Array | None]:
        zeros = jax.numpy.zeros(x.aval.shape, x.aval.dtype)
        total = add_into(zeros, public_ad.instantiate_zeros(cotangent), *rest)
        return [total, *(None for _ in rest)]

    public_ad.primitive_transposes[primitive] = whole
    with _optional("the gradient of a read costs a pass over its buffer"):
        ad = _private("interpreters.ad")
        null, holds_value = ad.NullAccum, ad.ValAccum

        def accumulating(cotangent: Array | public_ad.Zero, x: Any, *rest: Array) -> None:
            if type(cotangent) is ad.Zero or isinstance(x, null):
                return
            if isinstance(x, holds_value):
                x.val = add_into(ad.instantiate_zeros(x.val), cotangent, *rest)
            else:
                x.accum(whole(cotangent, x, *rest)[0])

        ad.fancy_transposes[primitive] = accumulating


def def_checkify(primitive: Primitive, checked: Callable[..., Sequence[Array]]) -> None:
    """Has `checkify` run `checked(*operands, **params)` in place of `primitive`.

    The public `checkify.debug_check` would do, but its effect takes every call of the enclosing
    `jit` off the fast dispatch path, checked or not.
    """

    def rule(*args: object, **params: object) -> object:
        checkify = _private("checkify")
        context, (error, enabled, *operands) = _split_checkify_context(args)
        if enabled & checkify.index_checks:
            enabled = enabled | checkify.user_checks
        jaxpr = jax.make_jaxpr(lambda *xs: checked(*xs, **params))(*operands)
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *operands)

    with _optional("checkify doesn't report the bad indices of its operators"):
        _private("checkify").error_checks[primitive] = rule


def skip_index_checks(primitive: Primitive) -> None:
    """Has `checkify` make every check but those of indices in the body of a `call_primitive`."""

    def rule(*args: object, call_jaxpr: ClosedJaxpr, **_: object) -> object:
        checkify = _private("checkify")
        context, (error, enabled, *operands) = _split_checkify_context(args)
        enabled = enabled - checkify.index_checks
        return checkify.checkify_jaxpr(*context, call_jaxpr, enabled, error, *operands)

    with _optional("checkify may report indices that its operators drop on purpose"):
        _private("checkify").error_checks[primitive] = rule


def _split_checkify_context(args: Sequence[object]) -> tuple[Sequence[object], Sequence[object]]:
    """The arguments of a `checkify` rule. Newer versions pass a context before the error."""
    if isinstance(args[0], _private("checkify").Error):
        return (), args
    return args[:1], args[1:]


def def_batching(primitive: Primitive, rule: Callable[..., object]) -> None:
    """Batches `primitive` by `rule(operands, axes, **params)` wherever an operand is batched."""

    def batched(
        axis_data: object, operands: Sequence[Array], axes: BatchAxes, **params: object
    ) -> object:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        if primitive.multiple_results:
            return results, [None] * len(results)
        return results, None

    batching.fancy_primitive_batchers[primitive] = batched


def open_jaxpr(jaxpr: ClosedJaxpr | Jaxpr) -> Jaxpr:
    """A jaxpr apart from its constants. In newer versions the two are one class."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def close_jaxpr(jaxpr: Jaxpr, consts: Sequence[object]) -> ClosedJaxpr:
    """`jaxpr`, with `consts` as the values of its constant variables."""
    if ClosedJaxpr is Jaxpr:
        return jaxpr.with_consts(consts)
    return ClosedJaxpr(jaxpr, consts)


def separate_consts(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Array]]:
    """A closed jaxpr with its constants as its first arguments, and those constants."""
    return _private("interpreters.partial_eval").separate_consts(jaxpr)


def live_jaxpr(traced: Traced) -> ClosedJaxpr | None:
    """The jaxpr that `traced` lowers, without its dead code. `None` if it has a `Ref` as input."""
    closed = traced.lojax.jaxpr
    if any(isinstance(x, jax.ref.AbstractRef) for x in closed.in_avals):
        return None
    jaxpr, consts = separate_consts(closed)
    without_dead_code = _private("interpreters.partial_eval").dce_jaxpr
    live, _ = without_dead_code(open_jaxpr(jaxpr), [True] * len(jaxpr.out_avals), instantiate=True)
    inputs = live.invars
    live = live.replace(constvars=inputs[: len(consts)], invars=inputs[len(consts) :])
    return close_jaxpr(live, consts)


def with_jaxpr(traced: Traced, jaxpr: ClosedJaxpr) -> Traced:
    """`traced`, with its options and arguments, for another jaxpr of the same type."""
    other = copy.copy(traced)
    lojax = other._lojax = copy.copy(traced.lojax)
    lojax._params = traced.lojax._params | {"jaxpr": jaxpr}
    if hasattr(lojax, "_finalized"):  # from jax 0.12.2, a cache of the old program
        lojax._finalized = None
    return other


def lowered_for(lowered: Lowered) -> tuple[str, bool]:
    """The platform of a lowered program, and whether it has several devices."""
    lowering = _computation(lowered)
    return lowering._platforms[0], len(lowering._device_list or ()) > 1


def scan_counts(params: Params) -> tuple[int, int]:
    """The number of constants and of carries among the operands of a `scan`."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def scan_params(consts: int, carries: int, operands: int, results: int) -> Params:
    """The parameters that tell a `scan` how its operands and results divide."""
    if not _PUBLIC_CALLS:
        return {"num_consts": consts, "num_carry": carries}
    trees = _private("flattree")
    inputs = consts, carries, operands - consts - carries
    outputs = carries, results - carries
    return {
        "ft_in": trees.pack(tuple(map(trees.nones, inputs))),
        "ft_out": trees.pack(tuple(map(trees.nones, outputs))),
    }


@contextlib.contextmanager
def manual_axes_in_scope() -> Iterator[None]:
    """Lets code be traced as in the body of the `shard_map` whose mesh is the current one.

    Which of its values vary along the manual axes isn't checked.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with _private("core").extend_axis_env_nd(axes), _private("config")._check_vma(False):
        yield


def call_primitive(name: str) -> Primitive:
    """A primitive that calls its `call_jaxpr` and survives transformations. It has no lowering."""
    if not _PUBLIC_CALLS:
        return _closed_call_primitive(name)
    primitive = Primitive(name)
    core: Any = _extend_core
    core.register_call_primitive_rules(primitive)
    with _optional(f"checkify makes no checks inside {name}"):
        checks = _private("checkify").error_checks
        checks[primitive] = checks[_private("core").eval_jaxpr_p]
    return primitive


def _closed_call_primitive(name: str) -> Primitive:
    """As `call_primitive`, from the rules of `closed_call`."""
    core, ad = _private("core"), _private("interpreters.ad")
    discharge, partial_eval = _private("state.discharge"), _private("interpreters.partial_eval")

    class Call(core.ClosedCallPrimitive):  # type: ignore[name-defined]
        def bind_with_trace(
            self,
            trace: jax.core.Trace,
            args: Sequence[object],
            avals: Sequence[jax.core.AbstractValue],
            params: Params,
            /,
        ) -> object:
            if type(trace).__name__ != "ShardMapTrace":
                return super().bind_with_trace(trace, args, avals, params)
            with core.set_current_trace(trace):  # an eager `shard_map` refuses calls
                return params["subfuns"][0].call_wrapped(*args)

    primitive, model = Call(name), core.closed_call_p
    primitive.def_impl(model.impl)
    primitive.def_effectful_abstract_eval(model.abstract_eval)
    for rules in (
        core.custom_typechecks,
        partial_eval.partial_eval_jaxpr_custom_rules,
        partial_eval.dce_rules,
        discharge._discharge_rules,
    ):
        rules[primitive] = rules[model]

    def transpose(cotangents: Sequence[Array], *args: object, call_jaxpr: ClosedJaxpr) -> None:
        jaxpr, consts = separate_consts(call_jaxpr)
        ad.call_transpose_fancy(primitive, cotangents, *consts, *args, call_jaxpr=open_jaxpr(jaxpr))

    ad.fancy_transposes[primitive] = transpose
    return primitive


def cached_only(jitted: Callable[..., Result]) -> Callable[..., Result | None]:
    """`jitted` for the calls that JAX dispatches from C++. For any other it just returns `None`."""

    def miss(*args: object, **kwargs: object) -> tuple[None, None, bool]:
        return None, None, True  # no result, nothing to cache, and forget the attempt

    kind: Any = type(jitted)
    twin = kind.__new__(kind)
    twin.__setstate__(kind.__getstate__(jitted) | {"cache_miss": miss})  # it shares the cache
    return twin


def is_concrete_key(x: object) -> bool:
    """Whether `x` is an array of PRNG keys that isn't traced."""
    return type(x) is _private("random.prng").PRNGKeyArray


def key_data(key: Any) -> jax.Array:
    """`jax.random.key_data` of a concrete key, in a hundredth of the time."""
    return key._base_array


def wrap_key_data(data: jax.Array, dtype: Any) -> jax.Array:
    """The key of this dtype. For concrete data it is several times quicker than JAX's function."""
    if isinstance(data, jax.core.Tracer):
        return jax.random.wrap_key_data(data, impl=dtype._impl)
    return _private("random.prng").PRNGKeyArray(dtype._impl, data)


def current_trace() -> jax.core.Trace:
    """The trace that a primitive would be bound on now."""
    return _private("core").trace_ctx.trace


def set_trace(trace: jax.core.Trace) -> None:
    """`set_current_trace`, for code that can't be a `with` block."""
    _private("core").trace_ctx.set_trace(trace)


def has_jaxprs(params: Params) -> bool:
    """Whether a primitive with these parameters has a program inside."""
    return any(True for _ in _extend_core.jaxprs_in_params(params))


def eagerness_test() -> CodeType:
    """The function by which JAX asks whether no transformation is active."""
    return _private("core").TracingContext.is_top_level.__code__


def jit_being_dispatched(test: FrameType) -> tuple[list[object], Params] | None:
    """The operands and parameters of a `jit`, if this call of the `eagerness_test` is its own.

    An eager `jit` bypasses the current trace.
    """
    if test.f_back is None:
        return None
    asker = test.f_back.f_back
    if asker is None or asker.f_code is not _private("pjit")._run_python_pjit.__code__:
        return None
    return asker.f_locals["args_flat"], asker.f_locals["p"].params


def jit_tracer() -> CodeType:
    """The function that finds the jaxpr of a `jit`, for a call or for `trace`."""
    return _private("pjit")._infer_params.__code__


def is_calling_jit(tracer: FrameType) -> bool:
    """Whether this call of the `jit_tracer` is for a call of the function."""
    return tracer.f_back is not None and tracer.f_back.f_code.co_name == "cache_miss"


def traced_jit(operands: Sequence[object], params: Params) -> Traced:
    """The `jit` with these parameters, as a function of its flat `operands`."""
    pjit, flatten = _private("pjit"), _private("tree_util").tracing_registry.flatten
    traced: Any = copy.copy(jax.jit(lambda: None).trace())
    traced._meta_tys_flat = [pjit.convert_to_metaty(x) for x in operands]
    traced._params = params
    traced._in_tree = flatten(((0,) * len(operands), {}))[1]
    traced.out_tree = jax.tree.structure([0] * len(params["jaxpr"].out_avals))
    return traced


def jit_runner() -> CodeType:
    """The function that runs a `jit` which isn't in the C++ cache. It takes a `jaxpr`."""
    return _private("pjit")._pjit_call_impl_python.__code__


def compiled_name(compiled: Any) -> str:
    """The name of the function of a `jax.stages.Compiled`."""
    return compiled._executable.unsafe_call.name.removeprefix("jit(").removesuffix(")")


def user_line(eqn: JaxprEqn) -> tuple[str, int] | None:
    """The innermost file and line outside JAX that made an equation."""
    frame = _private("source_info_util").user_frame(eqn.source_info.traceback)
    if frame is None:
        return None
    return frame.file_name, frame.start_line


def belongs_to(x: object, trace: jax.core.Trace) -> bool:
    """Whether `x` is a tracer of `trace`."""
    return issubclass(type(x), jax.core.Tracer) and x._trace is trace  # type: ignore[attr-defined]


@contextlib.contextmanager
def passing_for(outer: jax.core.Trace, inner: jax.core.Trace) -> Iterator[None]:
    """Makes `inner` the current trace, with the `get_opaque_trace_state` of `outer`.

    Flax NNX compares those states to refuse a write to an object from another trace.
    """
    own, inner._weakref = inner._weakref, outer._weakref
    try:
        with _extend_core.set_current_trace(inner):
            yield
    finally:
        inner._weakref = own


def set_debug_info(fun: Callable[..., object], info: DebugInfo) -> None:
    """Has JAX's errors describe the function `fun`, which takes no arguments, by `info`."""
    vars(fun)["__fun_debug_info__"] = info._replace(arg_names=())


@functools.cache
def dispatch_key() -> Any:
    """A thread-local setting that keys `jit`'s C++ cache, but not its traces."""
    return _private("config").config_ext.Config("stateops", None, include_in_jit_key=True)


def thread_state() -> Callable[[], None]:
    """Reads what JAX keeps for this thread, and returns a function that gives it to another.

    Ordered effects that the other thread dispatches then stay in sequence with this one's.
    """
    settings = _thread_settings()
    kind = _private("config").config_ext.Config
    values = list(map(kind.get_local, settings))
    shared = _private("dispatch").runtime_tokens, _private("mesh").thread_resources
    attributes = [dict(vars(local)) for local in shared]

    def adopt() -> None:
        list(map(kind.set_local, settings, values))  # a loop in Python would take twice as long
        for local, own in zip(shared, attributes, strict=True):
            vars(local).update(own)

    return adopt


@functools.cache
def _thread_settings() -> list[object]:
    kind = _private("config").config_ext.Config
    found = {}  # by id, since several modules may hold one setting
    for module in ("config", "core", "layout", "mesh"):
        for x in vars(_private(module)).values():
            if isinstance(x, kind):
                found[id(x)] = x
    return [*found.values(), dispatch_key()]
