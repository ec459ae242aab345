"""In-place state for JAX, without giving up pure functions."""

from typing import TYPE_CHECKING

from stateops._buffers.kv_cache import KVCache
from stateops._buffers.packing import pack, packed_map, segment_ids, segment_positions, unpack
from stateops._buffers.paged_cache import PagedKVCache
from stateops._buffers.ring import RingBuffer
from stateops._display.drawing import draw_sequence_slice
from stateops._explain.api import assert_in_place, explain
from stateops._explain.report import Report
from stateops._formats import register_formats as _register_formats
from stateops._ops.assign import assign, assign_inplace
from stateops._ops.assign_value import assign_value
from stateops._ops.at.api import at
from stateops._ops.forward_mode import forward_mode
from stateops._ops.ragged_copy.api import (
    sequence_slice,
    sequence_slice_inplace,
    which_implementation,
)
from stateops._ops.resources import Resources
from stateops._ops.tensor_remap import tensor_remap
from stateops._ops.variables import assign_variable, read_variable
from stateops._rewrite.api import in_place
from stateops._steps.jit import jit
from stateops._steps.recover import recover
from stateops._steps.store import Store
from stateops._whole.judging import explain_all
from stateops._whole.rewriting import in_place_all

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__version__ = "0.2.0"

__all__ = [
    "KVCache",
    "PagedKVCache",
    "Report",
    "Resources",
    "RingBuffer",
    "Store",
    "assert_in_place",
    "assign",
    "assign_inplace",
    "assign_value",
    "assign_variable",
    "at",
    "draw_sequence_slice",
    "explain",
    "explain_all",
    "forward_mode",
    "in_place",
    "in_place_all",
    "jit",
    "pack",
    "packed_map",
    "read_variable",
    "recover",
    "segment_ids",
    "segment_positions",
    "sequence_slice",
    "sequence_slice_inplace",
    "tensor_remap",
    "unpack",
    "which_implementation",
]

_register_formats()


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Gives `%load_ext stateops` the cell magics `%%explain` and `%%in_place`."""
    from stateops._cli.magics import StateopsMagics

    shell.register_magics(StateopsMagics)
