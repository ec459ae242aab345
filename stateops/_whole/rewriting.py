"""`in_place_all`."""

import contextlib
import warnings
from collections.abc import Iterator

from stateops._core.interception import intercepting
from stateops._rewrite.primitive import with_rewritten_body
from stateops._whole.left_out import LeftOut, noticing_left_out


@contextlib.contextmanager
def in_place_all() -> Iterator[None]:
    """Applies `in_place` to every program that runs inside the block, wherever its `jit` is.

    That includes functions that were compiled earlier, `pmap`, and loops that are called eagerly.
    Nothing is traced again, and only a program that changes is compiled again. It donates nothing
    that the program didn't. Blocks may nest.

    It can't reach other threads, a program that was compiled ahead of time, or a `shard_map` with
    no `jit` around it. Those run as they are, with a `RuntimeWarning`.

    Examples:
        >>> @jax.jit
        ... def fill(flags):
        ...     def body(i, rows):
        ...         return jnp.where(flags[i], rows.at[i].set(1.0), rows)
        ...     return jax.lax.fori_loop(0, 4096, body, jnp.zeros((4096, 128))).sum()
        >>> with so.in_place_all():
        ...     print(fill(jnp.arange(4096) < 2))
        256.0
    """
    warned: set[tuple[str, str]] = set()

    def warn(program: LeftOut) -> None:
        if (program.name, program.reason) in warned or not _would_change(program):
            return
        warned.add((program.name, program.reason))
        message = f"stateops.in_place_all left out {program.name}, which {program.reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    with noticing_left_out("in_place_all", warn), intercepting(edit=with_rewritten_body):
        yield


def _would_change(program: LeftOut) -> bool:
    if program.params is None:
        return True
    return with_rewritten_body(program.operands, program.params) is not program.params
