"""The back ends of attention. To add one, write its module and enter its name here."""

from stateops._dispatch.registry import ANY_PLATFORM, Registry
from stateops._ops.attention.case import Backend

BACKENDS = Registry[Backend](
    "attend", __package__, {"native": ("cpu",), "blocks": ("cpu", "tpu"), "xla": ANY_PLATFORM}
)
