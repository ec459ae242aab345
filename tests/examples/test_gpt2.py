import json

import gpt2
import numpy as np
import pytest
import serving
from helpers import ROOT
from model_folder import Weights

import stateops as so

pytestmark = pytest.mark.usefixtures("quick_compiles")

CONFIG = {"vocab_size": 24, "n_positions": 20, "n_embd": 16, "n_head": 2, "n_layer": 2}
CONFIG |= {"layer_norm_epsilon": 1e-5, "n_inner": None}
STOP = 1


def random_weights():
    """Weights with the names and shapes of a Hugging Face checkpoint."""
    shapes = {"ln_1": (16,), "attn.c_attn": (16, 48), "attn.c_proj": (16, 16), "ln_2": (16,)}
    shapes |= {"mlp.c_fc": (16, 64), "mlp.c_proj": (64, 16)}
    shapes = {f"h.{i}.{name}": shape for i in range(2) for name, shape in shapes.items()}
    shapes |= {"wte": (24, 16), "wpe": (20, 16), "ln_f": (16,)}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(size=shape) * (0.4 if "c_" in name else 1)
        weights[f"{name}.bias"] = rng.normal(size=shape[-1]) * 0.1
    return weights


def converted(weights):
    model = gpt2.describe(CONFIG, (STOP,))
    return model, gpt2.parameters(model, Weights(weights, "transformer."))


def uncached_logits(w, tokens):
    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in ("h.0", "h.1"):
        qkv = dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        q, k, v = qkv.reshape(-1, 3, 2, 8).transpose(1, 2, 0, 3)
        weights = np.exp(q @ k.mT / np.sqrt(8)) * np.tri(len(tokens))
        y = weights / weights.sum(-1, keepdims=True) @ v
        x = x + dense(y.swapaxes(0, 1).reshape(x.shape), f"{h}.attn.c_proj")
        y = dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        y *= (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2
        x = x + dense(y, f"{h}.mlp.c_proj")
    return norm(x[-1], "ln_f") @ w["wte.weight"].T


def greedy(weights, prompt, limit):
    tokens = []
    while len(tokens) < limit and STOP not in tokens:
        tokens.append(uncached_logits(weights, prompt + tokens).argmax())
    return tokens


def served(model, params, requests, slots=3, capacity=20, pages=None, chunk=8):
    cache = model.empty_cache(slots, capacity, pages)
    finished = [r for r in serving.serve(model, params, cache, requests, chunk) if r.done]
    return [r.generated for r in sorted(finished, key=lambda r: r.number)], finished


@pytest.mark.slow
def test_continuous_batching_gives_the_tokens_of_an_uncached_pass(compiles):
    weights, rng = random_weights(), np.random.default_rng(1)
    model, params = converted(weights)
    sizes = [(1, 20), (20, 1), (4, 3), (5, 9), (13, 8), (2, 2), (9, 12), (8, 6), (3, 15), (17, 4)]
    requests = [(rng.integers(0, 24, size).tolist(), limit) for size, limit in sizes]
    expected = [greedy(weights, *request) for request in requests]
    assert 0 < sum(tokens[-1] == STOP for tokens in expected) < 6

    tokens, finished = served(model, params, requests, pages=4)  # so that some requests wait
    assert tokens == expected
    assert [r.number for r in finished] != list(range(len(requests)))
    assert compiles.count("jit(step)") == 2
    compiles.clear()
    sharing = [(requests[1][0][:17] + prompt[:1], 3) for prompt, _ in requests]
    assert served(model, params, sharing, pages=4)[0] == [greedy(weights, *x) for x in sharing]
    assert not compiles


def test_bad_requests_and_models_are_refused():
    model, params = converted(random_weights())
    for request in (([], 1), ([1], 0), ([1] * 5, 5)):
        with pytest.raises(ValueError, match=r"Request 1 has .* at most 9"):
            served(model, params, [([1], 1), request], capacity=8)
    with pytest.raises(ValueError, match="needs 1 more pages"):
        served(model, params, [([1], 17)], pages=1)
    with pytest.raises(ValueError, match="outside 0 to 23"):
        served(model, params, [([24], 1)])
    with pytest.raises(ValueError, match="from 1 to 20"):
        model.empty_cache(1, capacity=21)
    with pytest.raises(ValueError, match="activation_function='gelu_new'"):
        gpt2.describe(CONFIG | {"activation_function": "relu"}, ())


@pytest.mark.download
def test_distilgpt2_gives_the_greedy_tokens_of_transformers():
    fixture = json.loads((ROOT / "tests/fixtures/gpt2.json").read_text())
    model, params, encode, _ = gpt2.load(fixture["model"])
    cases = fixture["cases"]
    requests = [(encode(case["text"]), case["limit"]) for case in cases]
    assert [prompt for prompt, _ in requests] == [case["prompt"] for case in cases]
    assert served(model, params, requests, 4, 128, chunk=16)[0] == [x["tokens"] for x in cases]
    n = np.ones(5, np.int32)
    so.assert_in_place(model.step, model.empty_cache(4, 128), params, n, n, n)
