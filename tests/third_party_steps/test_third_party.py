"""`explain`, `jit` and `in_place` on other libraries' steps. These need the `third-party` extra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bits

import stateops as so

pytestmark = [
    pytest.mark.third_party,
    pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64:UserWarning"),  # gymnax
    pytest.mark.filterwarnings("ignore:Some donated buffers were not usable"),
]


def pytest_generate_tests(metafunc):
    if "case" not in metafunc.fixturenames:
        return
    # Importing the libraries takes long, so it waits until these tests are asked for.
    cases = []
    if metafunc.config.option.markexpr == "third_party":
        from third_party import CASES

        cases = CASES
    metafunc.parametrize("case", cases, ids=lambda case: case.name)


# XLA copies these optimisers' moments. By default `explain` passes a copy of a leaf that the step
# rewrites whole anyway, and the labels don't. docs/benchmarks.md counts them as wrong.
MISSED = ("optax_lion", "optax_multi_steps")


def test_the_default_verdict_is_right_but_for_the_published_misses(case):
    from scoring import mistake

    built = case.build(1)
    report = so.explain(built.step, *built.args)
    if case.name in MISSED:
        assert mistake(case, report) == "false pass", report
        report = so.explain(strict=True)(built.step, *built.args)
    assert mistake(case, report) is None, report


def arrays(tree):
    def values(x):
        x = x[...] if isinstance(x, jax.Ref) else x
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_key else x)

    return [values(x) for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | jax.Ref)]


def ours(built):
    """The unchanged function as a step, and whether it has a state to donate."""
    import stateops.nnx

    state = [built.args[i] for i in built.state_argnums]
    if hasattr(built.step, "jitted_fn"):  # it updates NNX modules and doesn't return them
        step, count = stateops.nnx.as_step(built.fun), len(state)
        return lambda *args: step(args[:count], *args[count:])[1]
    return so.jit(built.fun, state_argnums=built.state_argnums, static_argnums=built.static_argnums)


def large_arrays(built, args):
    leaves = jax.tree.leaves([args[i] for i in built.state_argnums])
    return [x for x in leaves if isinstance(x, jax.Array) and x.size > 1024]


def addresses(built, args):
    return {x.unsafe_buffer_pointer() for x in large_arrays(built, args)}


def test_it_runs_as_a_step_with_the_same_results(case):
    built = case.build(1)
    if any(isinstance(built.args[i], jax.Ref) for i in built.state_argnums):
        with pytest.raises(TypeError, match=r"state is a jax\.Ref"):
            ours(built)(*built.args)
        return
    is_nnx = hasattr(built.step, "jitted_fn")
    copy = lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x  # noqa: E731
    found = []
    for step in (built.step, ours(built)):
        args = case.build(1).args if is_nnx else jax.tree.map(copy, built.args)
        for _ in range(2):
            # An NNX step would copy an array that we held, so note only where those are.
            donated = [] if is_nnx else large_arrays(built, args)
            before = addresses(built, args) if is_nnx else None
            result = step(*args)
            args = built.advance(args, result)
        found.append(arrays((result, [args[i] for i in built.state_argnums])))
    assert all(x.is_deleted() for x in donated)
    assert not is_nnx or before == addresses(built, args)
    for expected, actual in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_as_promised(actual, expected, before=None):
    """What `in_place` promises of an array. `before` is its value as an argument, if it was one.

    Fusing a multiply with an add saves one rounding, of the product, which may then move the sum by
    one unit in its last place. An update's product is the change that it makes.
    """
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        assert_bits(actual, expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    actual, expected = actual[finite], expected[finite]
    magnitude = np.abs(expected)
    if before is not None:
        before = before[finite]
        untouched = (expected == before) & (np.signbit(expected) == np.signbit(before))
        assert_bits(actual[untouched], expected[untouched])
        magnitude += np.nan_to_num(np.abs(expected - before), posinf=0)
    allowed = jnp.finfo(expected.dtype).eps * magnitude
    assert (np.abs(actual - expected) <= allowed).all(), np.abs(actual - expected).max()


def test_in_place_keeps_its_promise(case):
    from rewrites import _third_party

    built = case.build(1)

    def run(transform):
        """The state before a call, the state after it, and the other outputs."""
        lower, call = _third_party(built, transform)
        given = [lower.args[i] for i in built.state_argnums]
        before = arrays(given)
        state, outputs = call()
        return before, arrays(state or given), arrays(outputs)  # refs aren't returned

    before, state, outputs = run(lambda fun: fun)
    _, new_state, new_outputs = run(so.in_place)
    for actual, expected, old in zip(new_state, state, before, strict=True):
        assert_as_promised(actual, expected, old)
    for actual, expected in zip(new_outputs, outputs, strict=True):
        assert_as_promised(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "before"),
    [
        (1 + 2**-23, 1, 1),  # an untouched element moves
        (1 + 2**-22, 1, 0.75),  # by two units in the last place
        (np.nan, 1, 0),
        (1, np.nan, 0),
        (np.inf, 1, 0),
        (-np.inf, np.inf, 0),
    ],
)
def test_the_tolerance_is_no_wider_than_the_promise(actual, expected, before):
    assert_as_promised(*np.float32([[1 + 2**-23], [1], [0.75]]))
    with pytest.raises(AssertionError):
        assert_as_promised(*np.float32([[actual], [expected], [before]]))
