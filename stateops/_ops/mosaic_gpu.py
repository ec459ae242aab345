"""What the Mosaic GPU kernels share: the cards that they compile for, and their launch."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from stateops._core import compat
from stateops._core.tracing import type_like
from stateops._dispatch.target import AMPERE, HOPPER, Target

THREADS = 128  # in a block
VECTOR_BYTES = 16  # the widest load of a thread


def obstacle(target: Target) -> str | None:
    """Why Mosaic GPU can't compile for the card of `target`. Trying would abort the process."""
    if target.platform != "cuda" or target.capability >= HOPPER:
        return None
    if target.capability < AMPERE:
        return f"it needs an NVIDIA card from Ampere on, and this is {target.kind}"
    if not compat.mosaic_gpu_knows_ampere():
        return f"here this jax would compile it for Hopper, and this is {target.kind}"
    return None


def call(
    kernel: Callable[..., None],
    name: str,
    blocks: int,
    inputs: Sequence[Array | np.ndarray],
    outputs: Sequence[Array],
    interpret: object,
) -> list[Array]:
    """Runs `kernel(block, *inputs, *outputs)` on refs to global memory, and returns the outputs.

    The outputs are arrays to update in place, and the kernel must not read them. `interpret` is as
    for Pallas; with `True`, the kernel must not use layouts.
    """
    with jax.enable_x64(False):
        if interpret is True:
            # Pallas's effect-free interpreter runs only through `pallas_call`.
            return pl.pallas_call(
                lambda *refs: kernel(pl.program_id(0), *refs[len(outputs) :]),
                [type_like(x) for x in outputs],
                grid=(blocks,),
                input_output_aliases={i: i for i in range(len(outputs))},
                interpret=True,
            )(*outputs, *inputs)

        refs = [jax.new_ref(x) for x in outputs]
        pl.kernel(
            lambda *refs: kernel(lax.axis_index("block"), *refs),
            out_type=(),
            mesh=plgpu.Mesh(grid=(blocks,), grid_names=("block",)),
            # The barriers would only order a thread's reads and writes of the same memory.
            compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
            interpret=interpret,
            name=name,
        )(*inputs, *refs)
        return [jax.freeze(ref) for ref in refs]


def unravel(number: Array, shape: Sequence[int]) -> list[Array]:
    """`jnp.unravel_index`, in operations that Mosaic GPU has."""
    index = []
    for size in shape[:0:-1]:
        index.append(lax.rem(number, np.int32(size)))
        number = lax.div(number, np.int32(size))
    return [number, *index[::-1]]
