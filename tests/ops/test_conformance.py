"""Cases from NNVM, PopART, TensorFlow Lite and Paddle, in the file named by STATEOPS_CASES."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fitted import moves

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

ERRORS = {
    **dict.fromkeys(["shape", "index_shape", "count", "bad_id"], ValueError),
    "dtype": TypeError,
    "uninitialized": KeyError,
}


def decode(node):
    if {"dtype", "shape", "data"} <= node.keys():
        data = [float(x) if isinstance(x, str) else x for x in node["data"]]
        return np.array(data, node["dtype"]).reshape(node["shape"])
    return node


PATH = os.environ.get("STATEOPS_CASES")
CASES = json.loads(Path(PATH).read_text(), object_hook=decode) if PATH else []


def chained_increment(runs, w, w2):
    @so.jit
    def run(state):
        w = so.assign(state[0], state[0] + 1)
        w2 = so.assign(state[1], w + 1)
        return (w, w2), w2

    state, seen = (w, w2), []
    for _ in range(runs):
        state, w2 = run(state)
        seen.append(w2)
    return {"w2_after_run": seen}


def sgd(runs, data, weight, hyper):
    @so.jit
    def run(weight, t):
        gradient = jax.grad(lambda w: (data * w * w).sum())(weight) * hyper["rescale_grad"]
        update = gradient.clip(-hyper["clip"], hyper["clip"]) + hyper["wd"] * weight
        return so.assign(weight, weight - hyper["base_lr"] * hyper["lr_factor"] ** t * update), None

    for t in range(1, runs + 1):
        weight, _ = run(weight, t)
    return {"weight": weight}


def assign(program=None, cotangent=None, **inputs):
    if program:
        return {"chained_increment": chained_increment, "sgd": sgd}[program](**inputs)
    lhs, rhs = inputs["lhs"], inputs["rhs"]
    results = {"output": so.assign(lhs, rhs), "lhs_after": so.assign_inplace(jnp.array(lhs), rhs)}
    if cotangent is not None:
        results["grad_lhs"], results["grad_rhs"] = jax.vjp(so.assign, lhs, rhs)[1](cotangent)
    return results


def variable(steps, expected):
    resources, results = so.Resources(), {"reads": []}
    for i, step in enumerate(steps):
        try:
            if step["do"] == "assign":
                resources = so.assign_variable(resources, step["id"], step["value"])
            else:
                results["reads"].append(so.read_variable(resources, step["id"], step.get("dtype")))
        except ERRORS.get(expected.get("error"), ()):
            return results | {"error_step": i}
    return results


def tensor_remap(x, remap_type, ref=None, cotangent=None):
    remap = ["fwd_bwd_reverse", "fwd_bwd", "fwd"][remap_type]
    results = {"output": so.tensor_remap(x, ref, remap=remap)}
    if cotangent is not None:
        pull = jax.vjp(lambda x: so.tensor_remap(x, ref, remap=remap), x)[1]
        (results["grad_x"],) = pull(cotangent)
    return results


def needs_x64(case):
    arrays = [x for x in jax.tree.leaves(case) if isinstance(x, np.ndarray)]
    return any(x.dtype.itemsize == 8 for x in arrays)


def check(case, run):
    expected = dict(case["expected"])
    tolerance = {name: expected.pop(name, 0) for name in ("rtol", "atol")}
    expected.pop("backward_layout", None)  # test_tensor_remap.py tells the modes apart
    error = expected.pop("error", None)
    with jax.enable_x64(needs_x64(case)):
        if error and not expected:
            with pytest.raises(ERRORS[error]):
                run(**case["inputs"])
            return
        results = run(**case["inputs"])
    for name, wanted in expected.items():
        for a, b in zip(jax.tree.leaves(results[name]), jax.tree.leaves(wanted), strict=True):
            if any(tolerance.values()):
                np.testing.assert_allclose(a, b, **tolerance, strict=True)
            else:
                np.testing.assert_array_equal(a, b, strict=True)


def cases(sequence_slice):
    chosen = [case for case in CASES if (case["op"] == "sequence_slice") == sequence_slice]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


@cases(sequence_slice=False)
def test_case(case):
    runners = {
        "assign": assign,
        "variable": lambda steps: variable(steps, case["expected"]),
        "tensor_remap": tensor_remap,
        "assign_value": lambda **inputs: {"output": so.assign_value(**inputs)},
    }
    check(case, runners[case["op"]])


@cases(sequence_slice=True)
def test_sequence_slice_case(case, implementation, copy):
    def run(source, destination, **inputs):
        dtype = destination.dtype
        if source.dtype == dtype and not moves(implementation, dtype):
            source, destination = (x[..., None].view(np.uint8) for x in (source, destination))
            result = np.array(copy(source, destination, **inputs, mode="drop"))
            return {"output": result.view(dtype)[..., 0]}
        return {"output": copy(source, destination, **inputs, mode="drop")}

    check(case, run)
