import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of, moves, pointers
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stateops as so


def cache(lengths=(4, 1, 0), dropped=(2, 0, 0), layers=None):
    k = np.zeros((len(lengths), 2, *[layers] * bool(layers), 4, 8), "f")
    return jax.device_put(so.KVCache(k, k, np.int32(lengths), np.int32(dropped), layers))


def ring():
    return jax.device_put(so.RingBuffer({"a": np.zeros((8, 3), "f")}, np.int32(2), np.int32(2)))


def resources():
    return so.Resources({1: np.zeros(256, "f"), "1": np.int32(0)})


def table(x):
    """The cells of each row of the view, which has to be well-formed."""
    rows = ElementTree.fromstring(x._repr_html_()).iter("tr")
    return [[cell.text for cell in row if cell.text] for row in rows]


def test_the_lines():
    store = so.Store({"w": [np.zeros(3, "f")], "key": jax.random.key(0)}, snapshot_every=5)
    assert list(map(repr, (cache(), ring(), resources(), store, so.Store(1), so.Resources()))) == [
        "KVCache(slots=3, capacity=4, heads=2, head_dim=8, dtype=float32, lengths=[4, 1, 0], "
        "dropped=[2, 0, 0]; 1.5 KiB, on cpu:0)",
        "RingBuffer(capacity=8, size=2, stored.a: float32[8, 3]; 104 B, on cpu:0)",
        "Resources(1: float32[256], '1': int32[]; 1.0 KiB, on cpu:0)",
        "Store(snapshot_every=5, key: key<fry>[], w.0: float32[3]; 20 B, on cpu:0)",
        "Store(state: int32[]; 4 B, on cpu:0)",
        "Resources()",
    ]


def test_the_tables_and_the_bars():
    assert table(cache())[0] == ["stored_k", "float32[3, 2, 4, 8]", "768 B", "on cpu:0"]
    assert table(cache())[4:6] == [["slot 0", "4 of 4", "2 dropped"], ["slot 1", "1 of 4"]]
    assert re.findall(r"10px;width:(\d+)", cache()._repr_html_()) == ["240", "60", "0"]
    assert table(ring())[-1] == ["rows", "2 of 8"]
    assert table(cache([[1, 3]], [[0, 0]], layers=2))[4:] == [["slot 0", "3 of 4"]]
    batch = jax.tree.map(lambda x: np.stack([x, x]), (cache(), ring()))
    assert [table(x)[-1][0] for x in batch] == ["slot 1, 2", "rows 1"]


def test_sharding():
    x = jax.device_put(np.zeros((8, 8), "f"), NamedSharding(mesh_of(explicit=True), P("x")))
    copy = jax.device_put(x, x.sharding.update(spec=P()))
    assert [row[2:] for row in table(so.Store([x, copy]))] == [
        ["256 B (64 B per device)", f"sharded as {P('x')} on 4 devices"],
        ["256 B", "on each of 4 devices"],
    ]
    seen = []
    jax.eval_shape(lambda x: seen.append(repr(so.Resources({0: x}))), x)
    assert f"traced, sharded as {P('x', None)}" in seen[0]


@pytest.mark.parametrize("make", [cache, ring, resources])
def test_traced_abstract_deleted_and_other_leaves(make):
    x, seen = make(), []
    abstract = jax.eval_shape(lambda x: seen.extend([repr(x), table(x)[0][-1]]) or x, x)
    assert seen[0].endswith(", traced)") and seen[1] == "traced"
    assert repr(abstract).endswith(", abstract)") and table(abstract)[0][-1] == "abstract"
    for other in (P("x"), None, True, np.True_, jax.ShapeDtypeStruct((), "f")):
        mapped = jax.tree.map(lambda _, other=other: other, x)
        assert repr(mapped).startswith(f"{type(x).__name__}(")
        table(mapped)
    first, *rest = jax.tree.leaves(x)
    first.delete()
    assert repr(x).endswith(f"1 of {len(rest) + 1} arrays deleted)")
    for leaf in rest:
        leaf.delete()
    assert repr(x).endswith(", deleted)")
    assert {row[-1] for row in table(x)} == {"deleted"}


def test_a_store_that_has_lost_its_state():
    store = so.Store(np.zeros(2, "f"))
    store.state.delete()
    assert repr(store) == "Store(state: float32[2]; 8 B, deleted)"


def test_only_a_few_counts_reach_the_host_and_the_view_is_short(monkeypatch):
    fetched = []

    def spy(convert):
        def watched(x, *args, **kwargs):
            fetched.extend([x.size] if isinstance(x, jax.Array) else [])
            return convert(x, *args, **kwargs)

        return watched

    for owner, name in ((np, "array"), (np, "asarray"), (type(jnp.zeros(())), "__array__")):
        monkeypatch.setattr(owner, name, spy(getattr(owner, name)))
    many = so.Resources.tree_unflatten(None, ({}, dict.fromkeys(map(str, range(999)), jnp.ones(9))))
    for x in (cache([1] * 99, [0] * 99), cache([1] * 5000, [0] * 5000), ring(), many):
        assert len(repr(x)) < 200 and len(table(x)) < 30
    assert set(fetched) == {1, 99}
    assert "... 993 more" in repr(many)


def test_a_notebook_reaches_every_leaf_of_a_store_as_text():
    store = so.Store({f"<b>{i:03}": jnp.zeros(i % 2 + 1) for i in range(100)})
    shown = ElementTree.fromstring(store._repr_html_())
    lines = shown.find(".//details/pre").text.splitlines()
    assert shown.find(".//summary").text == "76 more"
    assert [row[0] for row in table(store)] + [x.split()[0] for x in lines] == list(store.state)
    assert lines[-1].split() == ["<b>099", "float32[2]", "8", "B", "on", "cpu:0"]


def test_showing_a_buffer_does_not_stop_its_donation():
    x = jax.tree.map(jnp.copy, cache())
    before = pointers(x.lengths)
    repr(x), table(x)
    after = jax.jit(lambda x: x + 1, donate_argnums=0)(x.lengths)
    assert pointers(after) == before


def test_names_stay_text():
    name = '<b onclick="x">&$'
    for x, path in (
        (so.Resources({name: 0}), repr(name)),
        (so.Store({name: 0}), name),
        (so.RingBuffer.create(2, {name: 0}), f"stored.{name}"),
    ):
        assert table(x)[0][0] == path
        assert "<b on" not in x._repr_html_()


def test_a_drawing_marks_just_the_segments_that_are_bad():
    rng, rows, kinds = np.random.default_rng(0), (8, 12), set()
    for _ in range(300):
        indices = rng.integers(-1, [[5], [8], [12]], (3, 3))
        drawing = so.draw_sequence_slice(*rows, *indices)
        written = [{at for _, at in moves(rows, *segment)} for segment in indices.T]
        for i, line in enumerate(repr(drawing).splitlines()[1:]):
            overlaps = any(written[i] & other for j, other in enumerate(written) if j != i)
            assert ("overlaps" in line) == overlaps
            assert ("BAD" in line) == (overlaps or len(written[i]) != indices[0, i])
            kinds |= set(re.findall("overlaps|negative|past the source|past the dest", line))
        ElementTree.fromstring(drawing._repr_html_())
    assert len(kinds) == 4


def boxes(drawing):
    """The left edge, the width and the fill of each box of each segment."""
    groups = ElementTree.fromstring(drawing.svg).iterfind("{*}g")
    found = (box.attrib for group in groups for box in group.iterfind("{*}rect"))
    return [(float(box["x"]), float(box["width"]), box["fill"]) for box in found]


def test_the_boxes_lie_on_their_rows():
    # Ten rows of 60 pixels, from 40.
    drawing = so.draw_sequence_slice(np.zeros((10, 2)), jax.ShapeDtypeStruct((10,), "f"), 2, 1, 7)
    assert boxes(drawing) == [(100, 120, "#3d8bd9"), (460, 120, "#3d8bd9")]
    assert boxes(so.draw_sequence_slice(10, 10, 3, 1, 8)) == [
        *[(100, 120, "#d1453b"), (520, 120, "#d1453b")],
        *[(220, 60, "none"), (640, 36, "none")],
    ]


def test_extreme_drawings():
    n, at = np.ones(5000, "i"), np.arange(5000)
    at[-1] = 10**6
    drawing = so.draw_sequence_slice(5000, 5000, n, np.arange(5000), at)
    assert len(drawing.svg) < 150_000
    assert repr(drawing).splitlines()[-2:] == [
        "4999: source[4999:5000] -> destination[1000000:1000001], BAD: ends past the destination",
        "... 4,988 more, of which 4,800 aren't drawn",
    ]
    assert not boxes(so.draw_sequence_slice(0, 0, [], [], []))
    assert all(
        0 <= x < 680 for x, _, _ in boxes(so.draw_sequence_slice(4, 4, 10**30, -(10**30), 0))
    )


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda draw: jax.jit(lambda n: draw(4, 4, n, 0, 0))(1), TypeError, "outside jit"),
        (lambda draw: draw(jnp.ones(()), 4, 1, 0, 0), ValueError, "source must have an axis"),
        (lambda draw: draw(4, -1, 1, 0, 0), ValueError, "destination must have an axis"),
        (lambda draw: draw(4, 4, [1, 1], 0, 0), ValueError, "one entry for each segment"),
        (lambda draw: draw(4, 4, "<b>", 0, 0), TypeError, "n must be an array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(so.draw_sequence_slice)


def test_a_store_shows_how_full_its_containers_are():
    rows = table(so.Store({"kv": cache(), "replay": ring()}))
    assert ["kv: slot 1", "1 of 4"] in rows and ["replay: rows", "2 of 8"] in rows


def test_one_slot_of_a_stacked_cache_shows_its_leaves():
    stacked = cache([[1, 1]], [[0, 0]], layers=2)
    assert "stored_k: float32[2, 2, 4, 8]" in repr(jax.tree.map(lambda x: x[0], stacked))
