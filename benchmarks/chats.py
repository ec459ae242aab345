"""The chat example beside `transformers` on PyTorch, on a queue of 32 chats in float32.

It needs the `chat` extra, `torch` and `transformers`. Loading and compiling aren't timed.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import chat
import serving

SYSTEM = "You are a patient teacher. Answer in plain words, and give an example where it helps."
TOPICS = "rain", "vaccines", "inflation", "black holes", "chess", "bread", "the internet", "bees"
FORMS = (
    "Explain {}.",
    "Write a short story about {}, for a child of six who can't get to sleep.",
    "I have to give a talk about {} to my class next week, and I know almost nothing about the "
    "subject. What are the five most important things that I should tell them, and in what order?",
    "List some common mistakes that people make when they talk about {}.",
)
Requests = list[tuple[list[int], int]]


def by_transformers(model: Any, requests: Requests, size: int) -> list[list[int]]:
    """In batches of `size`, of chats with similar limits, which is the order that suits it best."""
    order, answers = sorted(range(len(requests)), key=lambda i: requests[i][1]), {}
    for first in range(0, len(order), size):
        batch = {i: requests[i] for i in order[first : first + size]}
        width, eos = max(len(prompt) for prompt, _ in batch.values()), model.config.eos_token_id
        rows = [[-1] * (width - len(prompt)) + prompt for prompt, _ in batch.values()]
        tokens, limits = torch.tensor(rows), torch.tensor([limit for _, limit in batch.values()])
        output = model.generate(
            tokens.clamp(0),
            attention_mask=tokens >= 0,
            max_new_tokens=int(limits.max()),
            stopping_criteria=[lambda ids, *_, most=width + limits, **__: ids.shape[1] >= most],
            do_sample=False,
        )
        for (i, (_, limit)), row in zip(batch.items(), output[:, width:].tolist(), strict=True):
            answers[i] = row[: min(limit, [*row, eos].index(eos) + 1)]
    return [answers[i] for i in range(len(requests))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[8, 16, 32])
    sizes = parser.parse_args().batches
    model, params, encode, _ = chat.load(chat.MODEL)
    limits = np.random.default_rng(0).permutation(np.geomspace(16, 128, 32).astype(int)).tolist()
    prompts = [encode(form.format(topic), SYSTEM) for topic in TOPICS for form in FORMS]
    requests = list(zip(prompts, limits, strict=True))

    for label in ("stateops, with compilation", "stateops"):
        start = time.perf_counter()
        served = serving.serve(model, params, model.empty_cache(32, 256), requests)
        answers = [x for _, x in sorted({r.number: r.generated for r in served}.items())]
        ours = sum(map(len, answers)) / (time.perf_counter() - start)
        print(f"{label}: {ours:.1f} tokens a second", flush=True)
    peer = transformers.AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=torch.float32).eval()
    by_transformers(peer, [(prompts[0], 2)], 1)
    for size in sizes:
        start = time.perf_counter()
        found = by_transformers(peer, requests, size)
        speed = sum(map(len, found)) / (time.perf_counter() - start)
        assert found == answers
        print(f"transformers, batches of {size}: {speed:.1f}; ours / theirs {ours / speed:.2f}")


if __name__ == "__main__":
    main()
