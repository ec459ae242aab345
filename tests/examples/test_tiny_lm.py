import re
import shutil

import jax
import numpy as np
import pytest
import tiny_lm
import tiny_model
from helpers import assert_bits, mesh_of

MODEL = tiny_model.Model(width=16, layers=1, heads=2, context=32)
RUN = tiny_lm.Run(MODEL, 100, mesh_of((3,), ("data",)))  # 3 doesn't divide the batch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def trained(folder):
    return tiny_lm.train(RUN, folder, every=70)


@pytest.mark.slow
def test_the_loss_falls_and_the_state_advances(trained):
    state, losses = trained
    assert np.mean(losses[-10:]) < losses[0] - 2
    assert state["step"] == 100
    assert np.sum(jax.device_get(state["stats"]["bytes_seen"])) == 100 * 9 * MODEL.context
    params, average = (state[name]["Dense_0"]["kernel"] for name in ("params", "average"))
    assert not np.allclose(params, average)
    assert params.sharding.num_devices == 3


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bits(trained, folder, capsys, caplog):
    shutil.rmtree(folder / "100")
    with pytest.raises(FileExistsError, match="--resume"):
        tiny_lm.train(RUN, folder)
    with pytest.raises(FileExistsError, match="another run"):
        tiny_lm.train(RUN._replace(model=MODEL.clone(context=8)), folder, resume=True)
    state, losses = tiny_lm.train(RUN, folder, resume=True)
    assert losses == trained[1][70:]
    jax.tree.map(assert_bits, state, trained[0])
    assert re.match("train_step: (in place|passes)", capsys.readouterr().out)
    assert not caplog.records  # Orbax warns through logging


def test_a_batch_is_whole_documents_end_to_end():
    corpus, pack = tiny_lm.load_corpus(), jax.jit(tiny_lm.pack_batch, static_argnums=(2, 3))
    tokens, numbers = map(np.ravel, pack(corpus, jax.random.key(0), 8, 129))
    rows, at = np.array(corpus.rows), 0
    while at < len(tokens):
        document = rows[rows[:, 1] == numbers[at], 0][: len(tokens) - at]
        np.testing.assert_array_equal(tokens[at : at + len(document)], document)
        at += max(len(document), 1)
    assert numbers.all()


@pytest.mark.slow
def test_cached_decoding_gives_the_logits_of_a_full_pass(trained):
    variables, rows = {"params": jax.device_get(trained[0]["average"])}, np.arange(3)
    tokens = np.random.default_rng(0).integers(32, 127, (3, 32))
    full = np.array(jax.jit(MODEL.apply)(variables, tokens, np.ones_like(tokens)))
    step, n = tiny_model.decode_step(MODEL), np.array([1, 7, 20])
    cache, logits = step({}, variables, tokens[:, :20], n)
    for fed in n + np.arange(12)[:, None]:
        np.testing.assert_allclose(logits, full[rows, fed - 1], atol=2e-4)
        cache, logits = step(cache, variables, tokens[rows, fed][:, None], n * 0 + 1)


@pytest.mark.slow
def test_generation_serves_prompts_of_different_lengths(trained):
    params = jax.device_get(trained[0]["average"])
    texts = tiny_model.generate(MODEL, params, ["A ", "The class "], 8)
    assert [len(text) for text in texts] == [8] * 2
    with pytest.raises(ValueError, match="1 to 24 bytes"):
        tiny_model.generate(MODEL, params, ["x" * 25], 8)
