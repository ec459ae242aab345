"""`explain`, `jit` and `in_place` on other libraries' steps. These need the `third-party` extra."""

import jax
import numpy as np
import pytest

import stateops as so

pytestmark = [
    pytest.mark.third_party,
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64:UserWarning"),  # gymnax
    pytest.mark.filterwarnings("ignore:Some donated buffers were not usable"),
]


def pytest_generate_tests(metafunc):
    # Importing the libraries takes long, so it waits until these tests are asked for.
    cases = []
    if metafunc.config.option.markexpr == "third_party":
        from third_party import CASES

        cases = CASES
    metafunc.parametrize("case", cases, ids=lambda case: case.name)


def test_the_verdict_is_right(case):
    from scoring import mistake, report_on

    report = report_on(case)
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


def test_it_runs_as_a_step_with_the_same_results(case):
    built = case.build(1)
    if any(isinstance(built.args[i], jax.Ref) for i in built.state_argnums):
        with pytest.raises(TypeError, match=r"state is a jax\.Ref"):
            ours(built)(*built.args)
        return
    is_nnx = hasattr(built.step, "jitted_fn")
    copy = lambda x: jax.numpy.copy(x) if isinstance(x, jax.Array) else x  # noqa: E731
    found = []
    for step in (built.step, ours(built)):
        args = case.build(1).args if is_nnx else jax.tree.map(copy, built.args)
        for _ in range(2):
            donated = jax.tree.leaves([args[i] for i in built.state_argnums])
            result = step(*args)
            args = built.advance(args, result)
        found.append(arrays((result, [args[i] for i in built.state_argnums])))
    assert all(x.is_deleted() for x in donated if isinstance(x, jax.Array) and x.size > 1024)
    for expected, actual in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_in_place_gives_equal_results(case):
    from rewrites import unequal_results

    assert unequal_results(case.build(1)) == 0
