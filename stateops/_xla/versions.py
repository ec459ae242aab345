"""What XLA's CPU back end does by itself, for each version of jax that ships it."""

import jax
import jax.numpy as jnp
import numpy as np

_VERSION = jax.__version_info__[:3]

# It writes a row of a bfloat16 buffer as it is. Older ones widen the whole buffer to float32.
CPU_MOVES_BFLOAT16 = _VERSION >= (0, 11, 2)

# It keeps an `optimization_barrier` until it has decided what to copy.
CPU_KEEPS_BARRIERS = _VERSION >= (0, 11, 2)

# It lets any branch of a `cond` update a buffer in place.
CPU_BRANCHES_IN_PLACE = _VERSION >= (0, 11, 2)

# It compiles a loop into one kernel only if an iteration touches few bytes, and otherwise
# dispatches each operation separately. In older versions the limit is under 1 KiB.
CPU_FUSES_WIDE_LOOPS = _VERSION >= (0, 12)

# It schedules a slice of a buffer before a write to it, and writes through a reshape. Older ones
# copy the buffer for both.
CPU_ORDERS_READS = _VERSION >= (0, 12, 2)


def cpu_converts(dtype: np.dtype) -> bool:
    """Whether it converts a whole buffer of `dtype` to write one row."""
    if dtype == jnp.bfloat16:
        return not CPU_MOVES_BFLOAT16
    return dtype.name.startswith(("float8", "float4", "int4", "uint4"))
