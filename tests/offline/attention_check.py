"""Compiles `attend` for an absent accelerator, and checks that decoding never copies the cache.

cuDNN builds its kernels on the card, so `"cudnn"` is only lowered, in the ordinary tests.
"""

import argparse
import re
import sys
import warnings
from typing import NamedTuple

import targets

SLOTS, CAPACITY, HEADS = 32, 4096, 8


class Call(NamedTuple):
    paged: bool
    storage: str | None = None
    head_dim: int = 128
    group: int = 1
    tokens: int = 1
    options: bool = False


def grid():
    for paged in (False, True):
        plain = Call(paged)
        yield from (plain, plain._replace(group=4), plain._replace(head_dim=64))
        yield from (plain._replace(group=2, tokens=4), plain._replace(options=True))
        yield from (plain._replace(storage=x) for x in ("int8", "float8_e4m3fn", "float8_e5m2"))


def check(call, sharding, implementation):
    """What is wrong with the program, if anything, and its temporaries over the cache's bytes."""
    import jax

    import stateops as so

    kind = so.PagedKVCache if call.paged else so.KVCache
    sizes = SLOTS, CAPACITY, HEADS, call.head_dim
    cache = jax.eval_shape(lambda: kind.create(*sizes, dtype="bfloat16", storage=call.storage))
    q = jax.ShapeDtypeStruct((SLOTS, call.tokens, HEADS * call.group, call.head_dim), "bfloat16")
    options = {"window": 1024, "soft_cap": 30.0} if call.options else {}
    step = jax.jit(lambda cache, q: cache.attend(q, implementation=implementation, **options))
    args = jax.tree.map(lambda x: x.update(sharding=sharding), (cache, q))
    compiled = step.lower(*args).compile()
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache))
    share = compiled.memory_analysis().temp_size_in_bytes / size
    if implementation != "ragged_paged" and re.search(
        r" (while|conditional)\(", compiled.as_text()
    ):
        return "a loop or a branch", share
    return "a copy of the rows" * (share > 1 / 3 and implementation != "xla"), share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[*targets.TPUS, *targets.GPUS])
    target = parser.parse_args().target
    faults = []
    with targets.compiling_for(target) as sharding:
        warnings.simplefilter("error")
        for name in ["ragged_paged"] if target in targets.TPUS else ["mosaic_gpu", "xla"]:
            for call in grid():
                try:
                    fault, share = check(call, sharding, name)
                    said = f"{fault or 'compiles'}, with temporaries of {share:.2f} of the cache"
                    faults.append(fault)
                except Exception as error:
                    said = f"{type(error).__name__}: {str(error)[:200]}"
                    faults += [said] * ("can't use implementation" not in said)
                print(f"{name:13}{' '.join(map(str, call)):36}{said}", flush=True)
    print(f"{faults.count('')} of {len(faults)} passed")
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
