"""`resume_parallel.py DIRECTORY STEPS EXPLICIT`: data-parallel runs, resumed as the manual says."""

import re
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding

import stateops as so

try:
    from stateops.nnx import as_step, nnx
except ImportError:
    nnx = None

_page = (Path(__file__).parents[2] / "docs/how-to/save-and-resume.md").read_text()
_restore, _train = re.findall(r"```python\n(.*?)```", _page, re.DOTALL)[:2]
exec(_restore + _train, _manual := {})


def linen_run():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.Dense(4)(x) + jax.random.normal(self.make_rng("noise"), (4,)))

    @so.jit
    def step(state, x):
        def loss(params):
            rngs = {"noise": jax.random.fold_in(state["key"], state["train"].step)}
            return (state["train"].apply_fn(params, x, rngs=rngs) ** 2).mean()

        value, grads = jax.value_and_grad(loss)(state["train"].params)
        return state | {"train": state["train"].apply_gradients(grads=grads)}, value

    params = Model().init(jax.random.key(0), jnp.ones((1, 4)))
    train = TrainState.create(apply_fn=Model().apply, params=params, tx=optax.adam(0.1))
    return step, {"train": train, "key": jax.random.key(1)}, {}


def nnx_run():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
            self.last.kernel = self.first.kernel
            self.norm, self.rngs = nnx.BatchNorm(4, rngs=rngs), rngs
            self.scale = jnp.arange(4.0)

        def __call__(self, x):
            return self.last(self.norm(self.first(x)) + self.rngs.normal((4,))) * self.scale

    @as_step
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    model = Model(nnx.Rngs(0))
    state = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    return step, state, {"arrays": nnx.state, "update": nnx.update}


RUNS = {"linen": linen_run} | ({"nnx": nnx_run} if nnx else {})


def train(name, directory, steps, explicit):
    """The arrays of the state after that many steps, and the numbers of the batches it took."""
    axes = (AxisType.Explicit if explicit else AxisType.Auto,)
    rows, taken = NamedSharding(jax.make_mesh((4,), ("data",), axes), jax.P("data")), []

    def batch(i):
        taken.append(i)
        return jax.device_put(np.random.default_rng(i).normal(size=(8, 4)).astype("f"), rows)

    with jax.set_mesh(rows.mesh if explicit else None):
        step, state, options = RUNS[name]()
        state = _manual["train"](step, state, batch, Path(directory) / name, steps, **options)
    return options.get("arrays", lambda x: x)(state), taken


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for name in RUNS:
        train(name, sys.argv[1], int(sys.argv[2]), explicit=sys.argv[3] == "True")
