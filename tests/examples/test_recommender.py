"""The recommender learns, its step is sparse, and it reads a file or says what is wrong with it."""

import re

import optax
import pytest
import recommender

import stateops as so
from stateops.optax import lazy

CLEAN = "user,item,rating\nann,7,5\nbob,007,3\nann,NA,1\n"


@pytest.mark.slow
def test_it_learns(capsys):
    recommender.main(["--rows", "20000", "--steps", "150"])
    trained, untrained = re.search(r"items: (\S+), from (\S+)", capsys.readouterr().out).groups()
    assert float(trained) > 0.5 > 2 * float(untrained)


@pytest.mark.slow
def test_its_step_needs_no_temporary_like_a_table():
    data = recommender.invent(200_000, count=recommender.BATCH)
    state = recommender.create(data, lazy(optax.adam(0.02)))
    compiled = so.jit(so.in_place(recommender.train_step)).lower(state, data.pairs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < data.users * recommender.WIDTH


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("ann", '"a,n"') + "\n,,\n",
    ],
)
def test_a_file_as_people_save_it(text, tmp_path):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    data = recommender.read(tmp_path / "pairs.csv", "user", "item")
    assert (data.pairs.tolist(), data.users, data.items) == ([[0, 0], [1, 1], [0, 2]], 2, 3)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "No columns"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace(",", ";").encode(), "Separate the columns with commas"),
        (CLEAN.replace("rating", "item").encode(), "needs one column named 'item'"),
        (CLEAN.replace("bob", "").encode(), "Row 3 .* lacks a user"),
        (CLEAN.replace("bob", "b,o").encode(), "Expected 3 fields in line 3"),
        (b"user,item\n", "at least 2 interactions"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(contents, message, tmp_path):
    if contents is not None:
        (tmp_path / "pairs.csv").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        recommender.read(tmp_path / "pairs.csv", "user", "item")
