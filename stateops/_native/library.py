"""Loading the compiled kernels, and saying what is missing if they can't be loaded."""

import ctypes
import functools
from pathlib import Path

import jax

PATH = Path(__file__).with_name("libstateops.so")
# Each is both a symbol of the library and the target of a custom call.
TARGETS = (
    "stateops_ragged_copy",
    "stateops_ragged_zero",
    "stateops_ragged_sum",
    "stateops_attention",
)
# The dtypes whose sizes the library knows. A later jax may have more.
DTYPES = frozenset(
    [
        *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)),
        *(f"float8_{x}" for x in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2")),
        *("float8_e5m2fnuz", "float8_e5m3fnu", "float8_e8m0fnu", "float4_e2m1fn"),
    ]
)


@functools.cache
def load() -> str | None:
    """Registers the kernels with XLA. Returns `None`, or else what is wrong and how to fix it."""
    if not PATH.is_file():
        return (
            "the native library wasn't built. To get it, install a C++17 compiler and reinstall "
            "stateops from source with STATEOPS_REQUIRE_NATIVE=1 set, which shows any build error"
        )
    try:
        # Until the back end starts JAX only queues a handler, and a refusal would then break it.
        jax.local_devices(backend="cpu")
        library = ctypes.CDLL(str(PATH))
        for target in TARGETS:
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)))
    except (OSError, AttributeError, RuntimeError, ValueError) as error:
        return (
            f"the native library doesn't load on jax {jax.__version__} ({error}). To rebuild it "
            "for this jax, install scikit-build-core and reinstall stateops from source with "
            "pip's --no-build-isolation"
        )
    return None
