"""The back ends of attention. To add one, write its module and enter its name here."""

from stateops._dispatch.registry import ANY_PLATFORM, BY_NAME, Registry
from stateops._ops.attention.case import Backend

BACKENDS = Registry[Backend](
    "attend",
    __package__,
    {
        "native": ("cpu",),
        # These three have not run on their hardware.
        "mosaic_gpu": BY_NAME,
        "cudnn": BY_NAME,
        "ragged_paged": BY_NAME,
        "xla": BY_NAME,  # its memory grows with the queries times the capacity
        "blocks": ANY_PLATFORM,
    },
)
