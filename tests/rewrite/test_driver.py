"""The driver's contract, and what the pass costs and leaves behind."""

import gc
import re
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scaling
from checks import ROWS, assert_equal, notes, table

import stateops as so
from stateops._dispatch.target import Target
from stateops._rewrite import driver
from stateops._rewrite.ir.from_jaxpr import emit
from stateops._rewrite.ir.verify import MalformedGraph, verify
from stateops._rewrite.rule import Rewrite, Rule, Stage


def masked(x, i):
    return jnp.where(i > 0, x.at[i].set(1), x)


def only(match):
    return [[Rule(match, frozenset(["select_n"]), Stage.SIMPLIFY, "done")]]


def test_a_rule_that_fails_half_way_leaves_the_program_as_it_was(monkeypatch):
    def clumsy(result, context):
        def apply():
            result.graph.replace(result, result.node.operands[1])
            raise KeyError("lost")

        return Rewrite(result, apply)

    monkeypatch.setattr(driver, "all_stages", lambda: only(clumsy))
    with pytest.warns(RuntimeWarning, match="as it was written.*rule clumsy.*KeyError"):
        result = jax.jit(so.in_place(masked))(table(), 3)
    assert_equal(result, masked(table(), 3))


def test_a_rule_that_never_stops_is_stopped():
    def restless(result, context):
        which, *cases = result.node.operands

        def again():
            return jax.lax.select_n(which.load(), *(x.load() for x in cases))

        return Rewrite(result, lambda: result.graph.replace(result, emit(result.node, again)))

    jaxpr = jax.make_jaxpr(masked)(table(), 3)
    with pytest.warns(RuntimeWarning, match="restless.*never stops"):
        assert driver.rewrite(jaxpr, Target("cpu"), only(restless))[0] is jaxpr


def test_the_verifier_finds_a_broken_graph():
    def careless(result, context):
        return Rewrite(result, lambda: setattr(result.node, "position", -(2**99)))

    def forgetful(result, context):
        return Rewrite(result, result.node.operands[1].users.clear)

    jaxpr = jax.make_jaxpr(masked)(table(), 3)
    for match, fault in ((careless, "runs too early"), (forgetful, "has the wrong users")):
        with pytest.warns(RuntimeWarning, match=f"{MalformedGraph.__name__}.*{fault}"):
            driver.rewrite(jaxpr, Target("cpu"), only(match), verify)


def test_what_happens_to_one_buffer_does_not_depend_on_another():
    steps = [
        masked,
        lambda x, i: (x.at[i].set(1), x[i]),
        lambda x, i: (x.at[i].set(1), x),
        lambda x, i: jnp.where(jnp.arange(ROWS)[:, None] == i, 0, x),
    ]

    def all_at_once(buffers, i):
        return [step(x, i) for step, x in zip(steps, buffers, strict=True)]

    together = notes(all_at_once, [table()] * len(steps), 0)
    for k, step in enumerate(steps):
        alone = [(x.rule, x.made) for x in notes(step, table(), 0)]
        assert [(x.rule, x.made) for x in together if x.argument == k] == alone


def calls_made(jaxpr):
    """The work of the pass, as a count that no other load on the machine changes."""
    count = 0

    def tally(frame, event, _):
        nonlocal count
        count += event == "call" and "_rewrite" in frame.f_code.co_filename

    sys.setprofile(tally)
    try:
        driver.rewrite(jaxpr, Target("cpu"))
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("depth", [0, 6])
@pytest.mark.parametrize("kind", scaling.PROGRAMS)
@pytest.mark.sweep(1)
def test_the_work_is_linear_in_the_size(kind, depth):
    small, large = (calls_made(scaling.program(kind, n, depth)) for n in (4, 40))
    assert large <= 12 * small


def test_it_leaks_no_tracer_and_keeps_no_array_alive():
    constant = table() + 1
    reference = weakref.ref(constant)
    with jax.check_tracer_leaks():
        jax.jit(so.in_place(lambda i, x=constant: masked(x, i)))(1)
        so.in_place(jax.jit(lambda i, x=constant: masked(x, i)))(1)
    del constant
    gc.collect()
    assert reference() is None


def test_a_closed_over_array_is_embedded_once():
    constant = np.asarray(table(seed=1))

    @jax.jit
    def inner(x, i):
        return masked(x + constant, i)

    def step(x, i):
        return jax.lax.fori_loop(0, i, lambda k, x: inner(inner(x, k), i), inner(x, i))

    def copies(fun):
        """JAX either writes the array into the program, or passes it as a hidden argument."""
        text = jax.jit(fun).lower(table(), 1).as_text()
        return text.count("jax.const = true") + len(re.findall(r"constant dense.*512x64xf32", text))

    assert 0 < copies(so.in_place(step)) <= copies(step)
