import json

import chat
import numpy as np
import pytest
import serving
from helpers import ROOT

import stateops as so

pytestmark = pytest.mark.download


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    fixture = json.loads((ROOT / "tests/fixtures/chat.json").read_text())
    model, params, encode, _ = chat.load(fixture["model"])
    cases = fixture["cases"]
    requests = [(encode(case["text"], fixture["system"]), case["limit"]) for case in cases]
    assert [prompt for prompt, _ in requests] == [case["prompt"] for case in cases]

    cache = model.empty_cache(4, 256, pages=14)  # so that some chats wait for pages
    found = {r.number: r.generated for r in serving.serve(model, params, cache, requests, chunk=16)}
    assert [found[i] for i in range(len(cases))] == [case["tokens"] for case in cases]
    args = model, params["layers"][0], 0, np.zeros((8, model.hidden_size), "f"), np.ones(5, "i")
    so.assert_in_place(chat.layer, model.empty_cache(4, 2048), *args)
