"""The back ends of the ragged copy. To add one, write its module and enter its name here."""

from stateops._dispatch.registry import ANY_PLATFORM, BY_NAME, Registry
from stateops._ops.ragged_copy.backend import Backend

BACKENDS = Registry[Backend](
    "sequence_slice",
    __package__,
    {
        "native": ("cpu",),
        "callback": ("cpu",),
        # Mosaic GPU fails at run time on a buffer that isn't aligned to 256 bytes. XLA promises
        # only 16 for an input, and a lowering rule can't see the address.
        "mosaic_gpu": BY_NAME,
        "triton": ("cuda",),
        "mosaic_tpu": BY_NAME,  # no TPU compiler has seen it
        "slices": ("cpu", "tpu"),
        "scatter": ANY_PLATFORM,
    },
)
