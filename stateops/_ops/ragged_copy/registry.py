"""The back ends of the ragged copy. To add one, write its module and enter its name here."""

from stateops._dispatch.registry import ANY_PLATFORM, Registry
from stateops._ops.ragged_copy.backend import Backend

BACKENDS = Registry[Backend](
    "sequence_slice",
    __package__,
    {
        "native": ("cpu",),
        "callback": ("cpu",),
        "mosaic_gpu": ("cuda",),
        "triton": ("cuda",),
        "mosaic_tpu": ("tpu",),
        "slices": ("cpu", "tpu"),
        "scatter": ANY_PLATFORM,
    },
)
