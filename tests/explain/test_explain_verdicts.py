"""The verdicts are right both ways."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import ROOT, mesh_of
from jax import ShapeDtypeStruct, lax
from jax.sharding import NamedSharding, PartitionSpec
from ordinary import Transformer, decoding, language_training, training
from traps import TRAPS
from versions import TRAP_NEEDS, holds, needs_nnx, nnx

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

FIXTURES = sorted((ROOT / "tests/fixtures/hlo").glob("*.txt"))
BUFFER, ROW = (ShapeDtypeStruct(shape, jnp.float32) for shape in ((1024, 128), (128,)))


def assert_caught(trap, report):
    failed = [leaf for leaf in report.leaves if not leaf.ok]
    assert [leaf.path for leaf in failed] == [f"state[{key!r}]" for key in trap.blamed], report
    assert {leaf.verdict for leaf in failed} == {trap.verdict}, report
    assert all(leaf.remedy and 2 * leaf.extra_bytes >= leaf.nbytes for leaf in failed), report
    assert any("traps.py:" in (leaf.source or "") for leaf in failed), report


@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.sweep(9)
def test_each_trap_is_caught_and_its_twin_passes(name):
    trap = TRAPS[name]
    report = so.explain(trap.faulty, *trap.inputs(4096))
    if name not in TRAP_NEEDS or holds(TRAP_NEEDS[name]):
        assert_caught(trap, report)
    else:
        compiled = so.jit(trap.faulty).lower(*trap.inputs(4096)).compile()
        assert report.ok and compiled.memory_analysis().temp_size_in_bytes < 64 << 10
    so.assert_in_place(strict=True)(trap.fixed, *trap.inputs(4096))


@pytest.mark.parametrize("target", ["h100", "v5e"])
def test_there_are_fixtures(target):
    assert {p.stem.split(".")[2] for p in FIXTURES if target in p.name} == {"faulty", "fixed"}


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_programs_compiled_for_accelerators(monkeypatch, path):
    _, name, kind = path.stem.split(".")
    trap = TRAPS[name.replace("_", " ")]
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda _: path.read_text())
    report = so.explain(getattr(trap, kind), *trap.inputs(4096))
    if kind == "faulty":
        assert_caught(trap, report)
    else:
        assert [leaf.verdict for leaf in report.leaves] == ["in place", "unchanged", "unchanged"]


def judged(update):
    step = jax.jit(update, donate_argnums=0, keep_unused=True)
    return so.explain(step, BUFFER, 3, ROW, BUFFER)


def few(i):
    return i + jnp.arange(8)


def hot(i):
    return jax.nn.one_hot(few(i), BUFFER.shape[0])


HONEST = {
    "sgd": lambda x, i, row, g: x - 0.1 * g,
    "moving average": lambda x, i, row, g: 0.99 * x + 0.01 * g,
    "overwritten": lambda x, i, row, g: g,
    "cleared": lambda x, i, row, g: jnp.zeros_like(x),
    "a bias added": lambda x, i, row, g: x + row,
    "two rates of decay": lambda x, i, row, g: x * jnp.where(jnp.arange(128) < i, 0.9, 0.5),
    "thresholded": lambda x, i, row, g: jnp.where(x > 0, x, 0),
    "skipped unless finite": lambda x, i, row, g: jnp.where(jnp.isfinite(g).all(), x - g, x),
    "replaced now and then": lambda x, i, row, g: optax.periodic_update(g, x, i, 10),
    "one example's gradient": lambda x, i, row, g: x - g[:, :1] * (row - jax.nn.one_hot(i, 128)),
    "most of an embedding's gradient": lambda x, i, row, g: (
        x - jax.grad(lambda x: x[i + jnp.arange(512)].std())(x)
    ),
    "half of the columns": lambda x, i, row, g: jnp.where(jnp.arange(128) < 64, x - g, x),
    "a triangle": lambda x, i, row, g: x - jnp.tril(g),
    "a masked loss": lambda x, i, row, g: (
        x - jax.grad(lambda x: jnp.where(jnp.arange(1024) < i, (x * g).sum(1), 0).std())(x)
    ),
    "dropout": lambda x, i, row, g: x - g * jax.random.bernoulli(jax.random.key(i), 0.5, g.shape),
    "a low-rank update": lambda x, i, row, g: x + g[:, :8] @ g[:8],
    "stencil": lambda x, i, row, g: lax.fori_loop(0, i, lambda _, x: x + jnp.roll(x, 1, 0), x),
    "layer by layer": lambda x, i, row, g: lax.map(jnp.tanh, x),
    "factorised": lambda x, i, row, g: jnp.linalg.qr(x)[0],
    "a row from another": lambda x, i, row, g: x.at[i].set(x[i + 1]),
    "a write in a branch": lambda x, i, row, g: lax.cond(i, lambda: x.at[i].set(row), lambda: x),
}
MOVED = {
    "an embedding's gradient": lambda x, i, row, g: (
        x - 0.1 * jax.grad(lambda x: x[few(i)].std())(x)
    ),
    "a one-hot embedding's": lambda x, i, row, g: x - jax.grad(lambda x: (hot(i) @ x).std())(x),
    "interpolated": lambda x, i, row, g: x + jax.nn.one_hot(i, 1024)[:, None] * (row - x),
    "a padded row added": lambda x, i, row, g: x + jnp.pad(row[None], ((0, 1023), (0, 0))),
    "a concatenated row": lambda x, i, row, g: x + jnp.vstack([jnp.zeros((1023, 128)), row]),
    "a row of the identity": lambda x, i, row, g: x + jnp.eye(1024)[i][:, None] * row,
    "a row divided": lambda x, i, row, g: x.at[i].divide(row),
    "rows divided under vmap": lambda x, i, row, g: jax.vmap(lambda x, i: x.at[i].divide(row))(
        x.reshape(2, 512, 128), i + jnp.arange(2)
    ).reshape(x.shape),
    "a row raised to a power": lambda x, i, row, g: x.at[i].power(row),
    "every row visited": lambda x, i, row, g: lax.fori_loop(
        0, 1024, lambda j, x: x.at[j].set(jnp.where(j == i, row, x[j])), x
    ),
    "a function of one row": lambda x, i, row, g: jnp.where(
        jnp.arange(1024)[:, None] == i, jnp.tanh(x), x
    ),
    "a window by two bounds": lambda x, i, row, g: jnp.where(
        ((at := jnp.arange(1024)[:, None]) >= i) & (at < i + 2), g, x
    ),
    "a maximum with a row": lambda x, i, row, g: jnp.maximum(
        x, jnp.full_like(x, -jnp.inf).at[few(i)].set(row)
    ),
    "the diagonal": lambda x, i, row, g: x + row[0] * jnp.eye(1024, 128),
    "rows gathered in a loop": lambda x, i, row, g: (
        x - lax.fori_loop(0, 8, lambda j, z: z.at[i + j].set(row), jnp.zeros_like(x))
    ),
    "a row of bytes": lambda x, i, row, g: (
        x.view(jnp.uint8).at[i].set(row.view(jnp.uint8)).view(x.dtype)
    ),
    "reversed": lambda x, i, row, g: x[::-1],
    "permuted": lambda x, i, row, g: x[g[:, 0].astype(int)],
    "shifted by a write": lambda x, i, row, g: x.at[:-1].set(x[1:]),
    "blended": lambda x, i, row, g: x * (1 - (at := jax.nn.one_hot(i, 1024)[:, None])) + at * row,
    "blended by a product": lambda x, i, row, g: (
        x * (1 - hot(i).sum(0))[:, None] + hot(i).T @ g[:8]
    ),
    "a scaled scatter added": lambda x, i, row, g: (
        x + row[0] * jnp.zeros_like(x).at[few(i)].add(row)
    ),
    "a range decayed": lambda x, i, row, g: x * jnp.where(jnp.arange(128) < i, 0.9, 1),
    "a range cleared": lambda x, i, row, g: x * ((jnp.arange(1024) < i)[:, None]),
    "returned unchanged": lambda x, i, row, g: (x, x),
    "decayed, then copied in a loop": lambda x, i, row, g: lax.scan(
        lambda x, k: ((y := x.at[k].set(row)), x[k // 2] + y[k // 3]), x / 2, jnp.arange(8)
    ),
}


@pytest.mark.parametrize("name", [*HONEST, *MOVED])
@pytest.mark.sweep(15)
def test_a_whole_pass_must_compute_something(name):
    report = judged((HONEST | MOVED)[name])
    assert report.ok == (name in HONEST), report
    assert report.leaves[0].verdict != "unknown"


@pytest.mark.parametrize(
    "update", [lambda a, b: (a, a), lambda a, b: (2 * a - b, a)], ids=["target", "previous"]
)
def test_a_leaf_may_take_the_value_of_another(update):
    so.assert_in_place(lambda state: (update(*state), None), (BUFFER, BUFFER))


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(0.1), optax.adamw(0.1), optax.MultiSteps(optax.sgd(0.1, 0.9), 4)],
    ids=["sgd", "adam", "accumulated"],
)
@pytest.mark.sweep(1)
def test_an_ordinary_training_step_passes(optimizer):
    report = so.assert_in_place(min_bytes=0)(*training(optimizer))
    assert any("batch_stats" in leaf.path for leaf in report.leaves)
    assert {leaf.verdict for leaf in report.leaves} <= {"in place", "copied"}


def test_sharded_training_in_a_scan_passes():
    train, *args = training(optax.adam(0.1), width=512)
    sharding = NamedSharding(mesh_of(), PartitionSpec("x"))
    args = jax.tree.map(lambda x: x.update(sharding=sharding) if x.ndim else x, args)
    report = so.assert_in_place(lambda s, x: lax.scan(lambda s, _: train(s, x), s, length=3), *args)
    assert max(leaf.nbytes for leaf in report.leaves) == 512 * 512  # a quarter on each device


def test_a_sum_across_devices_passes_if_it_adds_to_most_rows():
    whole, split = (NamedSharding(mesh_of(), PartitionSpec(*spec)) for spec in ((), "x"))
    ids = ShapeDtypeStruct((4096,), jnp.int32, sharding=split)
    rows = ShapeDtypeStruct((4096, 128), jnp.float32, sharding=split)
    sums = BUFFER.update(sharding=whole)
    so.assert_in_place(lambda x, ids, rows: (x.at[ids].add(rows), None), sums, ids, rows)


def test_splitting_many_keys_passes():
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1 << 14))
    so.assert_in_place(lambda keys: jnp.unstack(jax.vmap(jax.random.split)(keys), axis=1), keys)


@needs_nnx
def test_split_nnx_state_passes():
    def create():
        model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(create))

    def train(state, x):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda model: model(x).std())(model))
        return nnx.state((model, optimizer)), None

    report = so.assert_in_place(train, state, jnp.ones((8, 256)))
    assert [leaf.verdict for leaf in report.leaves if "kernel" in leaf.path] == ["in place"] * 3


def test_a_transformer_passes_with_its_embedding_and_scanned_layers():
    so.assert_in_place(*language_training(Transformer(128, scanned=True), optax.sgd(0.1)))


@pytest.mark.parametrize(("scanned", "verdict"), [(False, "in place"), (True, "rewritten")])
def test_flaxs_own_cache_is_in_place_unless_scanned(scanned, verdict):
    report = so.explain(*decoding(Transformer(64, scanned, decode=True), 2, 512))
    assert [leaf.verdict for leaf in report.leaves if "cached" in leaf.path] == [verdict] * 2
    assert {leaf.verdict for leaf in report.leaves if "params" in leaf.path} == {"unchanged"}


@pytest.mark.parametrize(
    ("target", "ok"),
    [("__gpu$xla.gpu.triton", False), ("mosaic_gpu_v2", False), ("__cublas$gemm", True)],
)
def test_a_copy_for_a_pallas_call_fails(monkeypatch, target, ok):
    """No CPU compiles a GPU's call, so a callback is given its name. A library call computes."""

    def step(buffer):
        return jax.pure_callback(lambda x: x, BUFFER, buffer), None

    def renamed(compiled, as_text=jax.stages.Compiled.as_text):
        return re.sub(r'(?<=custom_call_target=")[^"]*', target, as_text(compiled))

    monkeypatch.setattr(jax.stages.Compiled, "as_text", renamed)
    assert so.explain(step, BUFFER).ok == ok
