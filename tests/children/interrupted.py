"""Sends itself signals while it runs steps, and prints what survived."""

import faulthandler
import json
import os
import random
import signal
import tempfile
import threading

import jax
import jax.numpy as jnp
import numpy as np

import stateops as so


def interrupt(number=signal.SIGINT):
    os.kill(os.getpid(), number)


def new_state():
    return {"key": jax.random.key(0), "counts": [jnp.zeros(64) for _ in range(20)]}


@so.jit
def step(state):
    return {"key": jax.random.split(state["key"])[0], "counts": [x + 1 for x in state["counts"]]}, 0


def is_whole(state):
    if any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
        return False
    return len(np.unique(np.array([np.array(x) for x in state["counts"]]))) == 1


def survivals(tries, start, expected=KeyboardInterrupt, number=signal.SIGINT):
    """How often the state is whole after a loop is interrupted at a random moment."""
    rng, count = random.Random(0), 0
    # A timer's SIGALRM comes at any instruction, where a thread would have to wait for the GIL.
    signal.signal(signal.SIGALRM, lambda *_: interrupt(number))
    for _ in range(tries):
        advance, state = start()
        advance()
        try:
            # It repeats, as a user would, in case Python drops the first in a finaliser.
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 4e-3), 5)
            while True:
                advance()
        except expected:
            signal.setitimer(signal.ITIMER_REAL, 0)
            count += is_whole(state())
    return count


def with_store():
    store = so.Store(new_state(), snapshot_every=8)
    return lambda: store.run(step), lambda: store.state


def pre_empted():
    """SIGTERM's handler saves a snapshot, changes the state and exits. All must be whole."""
    store, saved = so.Store(new_state()), []

    def handler(*_):
        signal.setitimer(signal.ITIMER_REAL, 0)
        saved.append(store.snapshot())
        store.run(step)
        raise SystemExit(1)

    signal.signal(signal.SIGTERM, handler)
    start = lambda: (lambda: store.run(step), lambda: store.state)  # noqa: E731
    whole = survivals(200, start, SystemExit, signal.SIGTERM)
    return [whole, sum(map(is_whole, saved)), signal.getsignal(signal.SIGTERM) is handler]


def nnx_loop(with_key):
    """The same for modules under `as_step`, with no store. None if NNX can't be imported."""
    try:
        from stateops.nnx import as_step, nnx
    except ImportError:
        return None

    @as_step
    def advance(model):
        for variable in model.counts:
            variable[...] += 1

    model = nnx.Dict(counts=nnx.List([nnx.Variable(jnp.zeros(64)) for _ in range(20)]))
    model.key = nnx.Variable(jax.random.key(0) if with_key else jnp.zeros(2))
    seen = []

    def values():
        return {"counts": [x.get_value() for x in model.counts], "key": model.key.get_value()}

    def handler(*_):
        signal.setitimer(signal.ITIMER_REAL, 0)
        seen.append(is_whole(values()))
        raise SystemExit(1)

    signal.signal(signal.SIGTERM, handler)
    whole = survivals(200, lambda: (lambda: advance(model), values), SystemExit, signal.SIGTERM)
    return [whole, sum(seen[-200:])]


def without(recover=lambda state: state, step=step):
    box = [new_state()]

    def advance():
        box[0], _ = step(box[0])

    return advance, lambda: recover(box[0])


@so.jit
def printing_step(state):
    """JAX dispatches a program with an effect from Python."""
    jax.debug.callback(int)
    return step(state)


def printing_store():
    store = so.Store(new_state())
    return lambda: store.run(printing_step), lambda: store.state


def during_compile():
    """The order of events, with a compile that can't finish until the interrupt has arrived."""
    events, arrived, store = [], threading.Semaphore(0), so.Store(0)

    def slow(state):
        if not events:
            events.append("trace")
            interrupt()
            events.append("the trace went on")
        return state + 1, state

    def stall(event, _start, fun_name="", **_):
        if "backend_compile" in event and "slow" in fun_name:
            events.append("compile")
            interrupt()
            if threading.current_thread() is threading.main_thread() or not arrived.acquire(
                timeout=60
            ):
                events.append("the compile held it up")

    jax.monitoring.register_scalar_listener(stall)
    for attempt in range(2):
        try:
            store.run(slow)
        except KeyboardInterrupt:
            events.append("interrupted")
            if attempt:
                arrived.release()
    return [*events, int(store.run(slow)), int(store.state)]


def disguised():
    """What comes out of a step whose tracing turns an interrupt into another error."""

    def disguising(state):
        try:
            interrupt()
        except KeyboardInterrupt:
            raise ValueError from None

    try:
        so.Store(0).run(disguising)
    except (KeyboardInterrupt, ValueError) as error:
        return type(error).__name__


def with_own_handler():
    """A handler that is set in C over Python's must stay, and one in Python must wait its turn."""
    events, store = [], so.Store(0)

    def signal_inside():
        interrupt()
        events.append("callback done")

    def calling(count):
        jax.debug.callback(signal_inside)
        return count + 1

    signal.signal(signal.SIGINT, lambda *_: events.append(int(store.state)))
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(signal.SIGINT, dump, chain=True, all_threads=False)
        store.run(calling)
        jax.effects_barrier()
        size = dump.tell()
        interrupt()
        return [*events, 0 < size < dump.tell()]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores SIGINT
    results = {"store": survivals(200, with_store), "disguised": disguised()}
    results |= {"pre-empted": pre_empted(), "nnx": [nnx_loop(False), nnx_loop(True)]}
    results["plain"] = survivals(50, without)
    results["recovered"] = survivals(200, lambda: without(so.recover))
    results["effects"] = [
        survivals(200, printing_store),
        survivals(200, lambda: without(so.recover, printing_step)),
    ]
    print(json.dumps(results | {"compile": during_compile(), "handler": with_own_handler()}))
