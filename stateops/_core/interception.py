"""Seeing each primitive that eager code binds, those of functions compiled earlier included.

The code still counts as eager for stateops and for Flax NNX. It doesn't for `jax.set_mesh` and
`jax.sharding.get_mesh`, which refuse to run in it. Other threads are not intercepted.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace

from stateops._core import compat

Params = dict[str, Any]
# Takes a primitive, its concrete operands and its parameters. Returns the parameters to run with.
Editor = Callable[[Primitive, Sequence[object], Params], Params]


@contextlib.contextmanager
def intercepting(edit: Editor) -> Iterator[None]:
    """Passes every primitive that the eager code inside runs through `edit`. Blocks may nest."""
    parent = compat.current_trace()
    # The two traces look alike to `jit`, whose cache would otherwise run programs unseen.
    with _dispatch_key(True), compat.passing_for(parent, _Interceptor(parent, edit)):
        yield


def is_intercepted() -> bool:
    """Whether the program that a `jit` compiled ahead of time may not be the one that it runs."""
    return isinstance(compat.current_trace(), _Interceptor)


class _Interceptor(jax.core.Trace):
    """A trace that has no tracers, and leaves the work to its parent."""

    def __init__(self, parent: jax.core.Trace, edit: Editor) -> None:
        super().__init__()
        self._parent, self._edit = parent, edit

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[object], params: Params, /
    ) -> object:
        with _dispatch_key(None), set_current_trace(self._parent):
            params = self._edit(primitive, operands, params)
            return self._parent.process_primitive(primitive, operands, params)

    def process_custom_jvp_call(self, _: Primitive, fun: Any, *rest: Any, **options: Any) -> object:
        with set_current_trace(self):
            return fun.call_wrapped(*rest[-1])  # the rules come before the operands

    process_custom_vjp_call = process_custom_jvp_call

    def stage_value(self, *args: object) -> object:
        return self._forward("stage_value", *args)

    def process_call(self, *args: object) -> object:
        return self._forward("process_call", *args)

    def process_shard_map(self, *args: object, **params: object) -> object:
        return self._forward("process_shard_map", *args, **params)

    def _forward(self, method: str, /, *args: object, **params: object) -> object:
        with _dispatch_key(None), set_current_trace(self._parent):
            return getattr(self._parent, method)(*args, **params)


@contextlib.contextmanager
def _dispatch_key(value: bool | None) -> Iterator[None]:
    setting = compat.dispatch_key()
    before = setting.swap_local(value)
    try:
        yield
    finally:
        setting.set_local(before)
