import jax
import numpy as np
import pytest
import tiny_lm

MODEL = tiny_lm.Model(width=32, heads=2, capacity=96)


@pytest.fixture(scope="module")
def trained():
    return tiny_lm.train(MODEL, 60)


def test_the_loss_falls_and_the_state_advances(trained):
    state, losses = trained
    assert np.mean(losses[-10:]) < losses[0] - 2
    assert state["step"] == 60
    assert state["stats"]["bytes_seen"].sum() == 60 * tiny_lm.BATCH * tiny_lm.LENGTH
    params, average = (state[name]["Dense_0"]["kernel"] for name in ("params", "average"))
    assert not np.allclose(params, average)


def test_a_batch_is_whole_documents_end_to_end():
    corpus = tiny_lm.load_corpus()
    tokens, numbers = map(np.ravel, tiny_lm.pack_batch(corpus, jax.random.key(0)))
    rows, at = np.array(corpus.rows), 0
    while at < len(tokens):
        document = rows[rows[:, 1] == numbers[at], 0][: len(tokens) - at]
        np.testing.assert_array_equal(tokens[at : at + len(document)], document)
        at += max(len(document), 1)
    assert numbers.all()


def test_cached_decoding_gives_the_logits_of_a_full_pass(trained):
    params, rows = trained[0]["average"], np.arange(3)
    tokens = np.random.default_rng(0).integers(32, 127, (3, 90))
    full = MODEL.apply({"params": params}, tokens, np.ones_like(tokens))
    n = np.array([1, 17, 70])
    cache, logits = tiny_lm.decode_step({}, MODEL, params, tokens[:, :70], n)
    for fed in n + np.arange(20)[:, None]:
        np.testing.assert_allclose(logits, full[rows, fed - 1], atol=2e-4)
        cache, logits = tiny_lm.decode_step(
            cache, MODEL, params, tokens[rows, fed][:, None], n * 0 + 1
        )


def test_generation_serves_prompts_of_different_lengths(trained):
    texts = tiny_lm.generate(MODEL, trained[0]["average"], tiny_lm.PROMPTS, 8)
    assert [len(text) for text in texts] == [8] * 4
    with pytest.raises(ValueError, match="1 to 88 bytes"):
        tiny_lm.generate(MODEL, trained[0]["average"], ["x" * 89], 8)
