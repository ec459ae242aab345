"""What reference/upstream-operators.md says each operator shares with its model, on small cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_nnvm_a_later_assign_sees_an_earlier_one_and_both_last_between_runs():
    @so.jit
    def run(state):
        first = so.assign(state[0], 2 * state[0])
        return first, so.assign(state[1], state[1] + first)

    state = jnp.array([1, 3]), jnp.array([0, 100])
    for expected in ([[2, 6], [2, 106]], [[4, 12], [6, 118]], [[8, 24], [14, 142]]):
        state = run(state)
        assert [x.tolist() for x in state] == expected


def test_nnvm_the_gradient_is_zero_for_lhs_and_the_cotangent_for_rhs():
    output, pull = jax.vjp(so.assign, jnp.array([1.0, 2]), jnp.array([3.0, 4]))
    assert output.tolist() == [3, 4]
    assert [x.tolist() for x in pull(jnp.array([5.0, 6]))] == [[0, 0], [5, 6]]


def test_nnvm_assign_neither_broadcasts_nor_casts():
    with pytest.raises(ValueError, match="shape"):
        so.assign(jnp.zeros((2, 3)), jnp.zeros(3))
    with pytest.raises(TypeError, match="dtype"):
        so.assign(jnp.zeros(3), jnp.zeros(3, int))


@pytest.mark.parametrize(
    ("n", "reads", "writes", "zero_unused", "expected"),
    [
        ([2, 1], [3, 0], [0, 5], False, [13, 14, -1, -1, -1, 10]),
        ([2, 1], [3, 0], [0, 5], True, [13, 14, 0, 0, 0, 10]),
        ([2, 2], [1, 1], [0, 3], False, [11, 12, -1, 11, 12, -1]),  # segments may share rows
        ([0, 1], [5, 4], [6, 2], False, [-1, -1, 14, -1, -1, -1]),  # empty, at the very end
        ([4], [3], [1], False, [-1, 13, 14, -1, -1, -1]),  # cut off where the source ends
        ([4], [0], [4], True, [0, 0, 0, 0, 10, 11]),  # and where the destination does
    ],
)
def test_popart_sequence_slice(n, reads, writes, zero_unused, expected):
    source, destination = jnp.arange(10, 15), jnp.full(6, -1)
    for copy in (so.sequence_slice, so.sequence_slice_inplace):
        result = copy(source, destination, n, reads, writes, zero_unused=zero_unused, mode="drop")
        assert result.tolist() == expected


def test_popart_rows_need_only_have_as_many_elements():
    source = jnp.arange(12).reshape(3, 2, 2)
    result = so.sequence_slice(source, jnp.zeros((2, 4), int), [1], [2], [1])
    assert result.tolist() == [[0, 0, 0, 0], [8, 9, 10, 11]]
    with pytest.raises(ValueError, match="row"):
        so.sequence_slice(source, jnp.zeros((2, 3), int), [1], [2], [1])


@pytest.mark.parametrize("remap", ["fwd_bwd_reverse", "fwd_bwd", "fwd"])
def test_popart_a_remap_changes_no_value_or_gradient(remap):
    x, reference = jnp.array([1.0, 2]), jnp.array([7.0, 7])
    output, pull = jax.vjp(lambda x: so.tensor_remap(x, reference, remap=remap), x)
    assert (output.tolist(), pull(jnp.array([3.0, 4]))[0].tolist()) == ([1, 2], [3, 4])


def test_tensorflow_lite_a_variable_lasts_between_calls_and_may_change_shape_and_type():
    @so.jit
    def swap(resources, value):
        old = so.read_variable(resources, 7)
        return so.assign_variable(resources, 7, value), old

    resources = so.assign_variable(so.Resources(), np.array([7], "int32"), np.float32(1.5))
    resources = so.assign_variable(resources, "handle", np.array([True]))
    values = [np.array([1, 2, 3], "int32"), np.zeros((0, 2), "float16"), np.array(4, "uint8")]
    for value, expected in zip(values, [np.float32(1.5), *values], strict=False):
        resources, old = swap(resources, value)
        np.testing.assert_array_equal(old, expected, strict=True)
    assert so.read_variable(resources, "handle").tolist() == [True]


def test_tensorflow_lite_a_read_needs_an_assigned_id_of_one_element_and_the_stored_type():
    resources = so.assign_variable(so.Resources(), 1, jnp.zeros(2))
    with pytest.raises(KeyError, match="id 2"):
        so.read_variable(resources, 2)
    with pytest.raises(ValueError, match="id"):
        so.read_variable(resources, np.array([1, 1]))
    with pytest.raises(TypeError, match="int32"):
        so.read_variable(resources, 1, "int32")


def test_paddle_values_fill_the_shape_in_row_major_order_and_must_fill_it_exactly():
    result = so.assign_value([2, 3], [1, 2, 3, 4, 5, 6], "int32")
    np.testing.assert_array_equal(result, np.array([[1, 2, 3], [4, 5, 6]], "int32"), strict=True)
    assert so.assign_value([2], [0, 1], "bool").tolist() == [False, True]
    for shape in ([2, 2], [7], [-1, 3]):
        with pytest.raises(ValueError, match="shape"):
            so.assign_value(shape, [1, 2, 3, 4, 5, 6], "int32")
