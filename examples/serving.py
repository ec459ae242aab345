"""Continuous batching on a paged cache, for any model. `chat.py` and `gpt2.py` use it.

Each step packs one token for every slot that is generating, and fills the rest of its width with
pieces of prompts. The beginning that all the prompts share is computed and stored once.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from jax import Array

import stateops as so


class Model(Protocol):
    vocab_size: int
    stop_tokens: tuple[int, ...]

    def step(
        self, cache: so.PagedKVCache, params: Any, tokens: Any, n: Any, last: Any
    ) -> tuple[so.PagedKVCache, Array]:
        """Feeds `n[i]` packed tokens to slot `i`. Gives the likeliest after the tokens `last`."""


@dataclasses.dataclass
class Request:
    number: int
    prompt: list[int]
    limit: int  # the most tokens to generate
    generated: list[int] = dataclasses.field(default_factory=list)
    fed: int = 0  # how many of its tokens the cache holds
    done: bool = False

    @property
    def unfed(self) -> list[int]:
        return (self.prompt + self.generated)[self.fed :]


@so.jit
def start(cache: so.PagedKVCache, free: Array, admitted: Array) -> so.PagedKVCache:
    """Gives back the pages of the `free` slots, and shares those of slot 0 with the `admitted`."""
    return cache.reset(free).copy_slot(0, admitted)


def feed(
    cache: so.PagedKVCache, model: Model, params: Any, active: dict[int, Request], chunk: int
) -> tuple[so.PagedKVCache, dict[int, int]]:
    """Runs one step of at most `chunk` tokens. Gives the likeliest next token of each slot fed."""
    n = np.zeros(cache.slots, np.int32)
    for slot in sorted(active, key=lambda slot: len(active[slot].unfed)):
        n[slot] = min(len(active[slot].unfed), chunk - n.sum())
    slots = np.flatnonzero(n).tolist()
    tokens = [token for slot in slots for token in active[slot].unfed[: n[slot]]]
    # Each width is a compilation, so there are only a few.
    width = min(chunk, max(4, 1 << (len(tokens) - 1).bit_length()))
    last = np.resize(n[slots].cumsum(dtype=np.int32) - 1, min(width, cache.slots - 1))
    cache, best = model.step(cache, params, np.resize(np.int32(tokens), width), n, last)
    for slot in slots:
        active[slot].fed += int(n[slot])
    return cache, dict(zip(slots, best.tolist(), strict=False))


def common_start(prompts: list[list[int]]) -> list[int]:
    columns = zip(*prompts, strict=False)
    return [tokens[0] for tokens in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]


def serve(
    model: Model,
    params: Any,
    cache: so.PagedKVCache,
    requests: Iterable[tuple[list[int], int]],
    chunk: int = 64,
) -> Iterator[Request]:
    """Continues each `(prompt, limit)` greedily, and yields a request whenever it gains a token.

    It consumes the empty `cache`, whose slot 0 keeps the shared beginning. A request waits until
    there is a slot for it, and pages for all that it may generate.
    """
    if cache.slots < 2:
        raise ValueError(f"There must be a slot for requests; got {cache.slots - 1}.")
    if chunk < 1:
        raise ValueError(f"chunk must be 1 or more; got {chunk}.")
    queue = collections.deque(Request(i, list(p), limit) for i, (p, limit) in enumerate(requests))
    shared = Request(-1, common_start([r.prompt[:-1] for r in queue]), 0)
    size, spare = cache.page_size, int(cache.free_pages) - -(-len(shared.prompt) // cache.page_size)

    def pages(r: Request) -> int:  # the last token is never fed, so it needs no room
        return -(-(len(r.prompt) + r.limit - 1) // size) - len(shared.prompt) // size

    for r in queue:
        asks = f"Request {r.number} has {len(r.prompt)} tokens and asks for {r.limit} more"
        if not r.prompt or r.limit < 1 or len(r.prompt) + r.limit - 1 > cache.capacity:
            most = cache.capacity + 1
            raise ValueError(f"{asks}. Each must be 1 or more, and their sum at most {most}.")
        if pages(r) > spare:
            raise ValueError(f"{asks}, so the cache needs {pages(r) - spare} more pages.")
        if not all(0 <= token < model.vocab_size for token in r.prompt):
            raise ValueError(f"Request {r.number} has a token outside 0 to {model.vocab_size - 1}.")
    while shared.fed < len(shared.prompt):
        cache, _ = feed(cache, model, params, {0: shared}, chunk)

    active: dict[int, Request] = {}
    while queue or active:
        free, admitted = np.zeros((2, cache.slots), bool)
        for slot in range(1, cache.slots):
            if slot in active and active[slot].done:
                free[slot], spare = True, spare + pages(active.pop(slot))
        for slot in range(1, cache.slots):
            if slot not in active and queue and pages(queue[0]) <= spare:
                active[slot] = r = queue.popleft()
                admitted[slot], spare, r.fed = True, spare - pages(r), shared.fed
        if free.any() or admitted.any():
            cache = start(cache, free, admitted)
        if active:
            cache, best = feed(cache, model, params, active, chunk)
            for slot, token in best.items():
                if not (r := active[slot]).unfed:
                    r.generated.append(token)
                    r.done = token in model.stop_tokens or len(r.generated) == r.limit
                    yield r
