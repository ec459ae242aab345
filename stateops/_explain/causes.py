"""Each way in which a leaf can miss being updated in place: its verdict, and the remedy."""

from typing import NamedTuple

from stateops._explain.findings import Verdict


class Cause(NamedTuple):
    verdict: Verdict
    remedy: str  # a format string, with at most one field


IN_PLACE = Cause("in place", "")
UNCHANGED = Cause("unchanged", "")
CREATED = Cause(
    "created", "This call makes it: to judge later calls, explain the state that this one returns."
)
NOT_DONATED = Cause(
    "not donated",
    "Compile the outermost function with stateops.jit, or with donate_argnums=0; a jit inside "
    "another donates nothing.",
)
DROPPED = Cause("not reused", "The step doesn't return it: return it, or pass it as an argument.")
DRIFTS = Cause("not reused", "It goes in as {}: return the type it came in.")
GROWS = Cause(
    "not reused", "It goes in as {}: make it at its largest size, and write to it by index."
)
PRUNED = Cause(
    "not reused",
    "jax.jit drops an input that the step never reads: use stateops.jit, or keep_unused=True.",
)
MISPLACED = Cause(
    "not reused",
    "It comes out with another sharding or layout: use stateops.jit, or pin out_shardings.",
)
MISPAIRED = Cause(
    "not reused",
    "jax.jit pairs donated buffers with outputs by order, and didn't give this leaf its own: use "
    "stateops.jit, or return the state first and add no leaves to it.",
)
SWAPPED = Cause(
    "copied",
    "It is filled from {}, and a buffer can't change path: swap the leaves outside the step.",
)
RETURNED = Cause(
    "copied", "The step's output holds it too, in a second buffer: read it from the state instead."
)
OLD_VALUE_LIVES = Cause(
    "copied",
    "The old value is still needed when the new one is written: read or return only the updated "
    "array, and keep any row that you need from before in the state.",
)
OLD_VALUE_LIVES_IN_LOOP = Cause(
    "copied",
    "Each turn of a loop needs the old value after writing the new one: read only the updated "
    "array, and under grad write with stateops.sequence_slice.",
)
BRANCHED = Cause(
    "copied",
    "A cond, or a read of the old value, makes XLA keep two versions: write outside the cond, "
    'skipping with an index past the end and mode="drop", and read only the updated array.',
)
RESHAPED = Cause(
    "copied",
    "A reshape, or a read of the old value, makes XLA keep two versions: write to it in the shape "
    "that it is stored in, and read only the updated array.",
)
RELAID = Cause(
    "copied",
    "It is moved to another layout and back: store it in the shape and axis order that the write "
    "uses.",
)
STAGED = Cause(
    "copied",
    "XLA moves it to another kind of memory and back; on a TPU it does so only with leaves that "
    "fit on the chip, so check the step at its real size.",
)
HARMLESS = Cause(
    "copied",
    "XLA copies a leaf that the step rewrites whole anyway, which seldom costs much; only "
    "strict=True fails it.",
)
CONVERTED = Cause(
    "converted",
    "All of it is converted to write a part: cast the rows and not the buffer, and where XLA "
    "converts by itself (narrow floats on a CPU) write with stateops.sequence_slice.",
)
MASKED = Cause(
    "rewritten",
    "A mask rewrites all of it, as does vmap of cond or while_loop: write by index, and skip a "
    'write with an index past the end and mode="drop".',
)
RESTACKED = Cause(
    "rewritten",
    "It is taken apart and put together again, as by jnp.stack or scan's xs and ys: carry the "
    "whole array, and write to it with .at[layer, row].",
)
SHIFTED = Cause(
    "rewritten",
    "Its rows are only moved: leave them where they are and move an index, as a ring buffer does.",
)
GATHERED = Cause(
    "gathered",
    "Its shards are sent between devices for the write: scatter with an array of indices, and "
    "don't slice or reshape across a sharded axis.",
)
SUMMED = Cause(
    "gathered",
    "Each device adds its own rows, and all of it is then summed across them: replicate the rows "
    "and their indices before the write.",
)
OPAQUE = Cause(
    "unknown",
    "It comes out of {}, which can't be seen into; if that is your kernel or callback, "
    "give it input_output_aliases.",
)
UNREADABLE = Cause(
    "unknown", "The compiled program couldn't be read ({}); look at its as_text() yourself."
)
