"""Compiles the corpus of traps for an absent accelerator, and checks `explain`'s verdicts.

Every trap must be caught, and every twin and everyday step must pass. Where a step passes, the HLO
and the memory analysis must agree by a cruder test that shares no code with `explain`.
"""

import argparse
import math
import re
import sys
import warnings
from pathlib import Path

import targets

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "hlo"
ROWS = 1 << 20  # more than a TPU could move into vector memory
MOVES = "copy|convert|select|slice|concatenate|transpose|all-gather|all-to-all"
KEPT = {
    "faulty": ["old buffer read", "restacked layers", "mask in a branch", "sharded window"],
    "fixed": ["mask in a branch", "fp8"],
}


def four_devices(target):
    from jax.experimental import topologies

    if target in targets.TPUS:
        return topologies.get_topology_desc(targets.TPUS[target][0], "tpu").devices
    config = targets._gpu_config(*targets.GPUS[target])
    options = {"topology": "1x1x4", "target_config": config}
    return topologies.get_topology_desc(f"{target}x4", "cuda", **options).devices


def fault(trap, kind, report, compiled, buffer):
    """What is wrong with the report on one of a trap's steps, if anything."""
    failed = {(leaf.path, leaf.verdict) for leaf in report.leaves if not leaf.ok}
    if kind == "faulty" and not trap.cpu_only:
        expected = {(f"state[{key!r}]", trap.verdict) for key in trap.blamed}
        return "" if failed == expected else f"missed\n{report}"
    if failed:
        return f"failed\n{report}"
    size = math.prod(buffer.sharding.shard_shape(buffer.shape))
    moves = re.findall(rf"= \(?\w+\[([\d,]+)\].* ({MOVES})(?:-start)?\(", compiled.as_text())
    whole = {op for shape, op in moves if math.prod(map(int, shape.split(","))) >= size // 4}
    if whole or compiled.memory_analysis().temp_size_in_bytes > size // 4:
        return f"passed, despite {', '.join(whole) or 'large temporaries'}"
    return ""


def portable(text):
    """`text` without this machine's paths, and without the back end's tuning."""
    text = re.sub(r'"/[^"]*/site-packages/', '"', text.replace(f'"{ROOT}/', '"'))
    return re.sub(r", backend_config=(?!.*known_trip_count).*", "", text).rstrip() + "\n"


def check(target, sharding, write):
    """A label and a fault, or an empty string, for each step."""
    import jax
    import traps

    import stateops as so

    devices = four_devices(target)
    for name, trap in traps.TRAPS.items():
        args = trap.inputs(ROWS, devices)
        for kind in KEPT:
            step = getattr(trap, kind)
            step = step if hasattr(step, "lower") else so.jit(step)
            report = so.explain(step, *args)
            compiled = step.lower(*args).compile() if report.ok or name in KEPT[kind] else None
            if write and name in KEPT[kind]:
                path = FIXTURES / f"{target}.{name.replace(' ', '_')}.{kind}.txt"
                path.write_text(portable(compiled.as_text()))
            yield f"{name}, {kind}", fault(trap, kind, report, compiled, args[0]["buffer"])
    for name, (step, *args), blamed in everyday():
        report = so.explain(step, *jax.tree.map(lambda x: x.update(sharding=sharding), args))
        failed = [leaf.path for leaf in report.leaves if not leaf.ok]
        expected = [leaf.path for leaf in report.leaves if blamed and blamed in leaf.path]
        yield name, "" if failed == expected else f"wrong\n{report}"


def everyday():
    """A label, a step and its arguments, and what the paths of the leaves that must fail hold."""
    import optax
    from ordinary import Transformer, decoding, language_training, training

    for name, optimizer in {"SGD": optax.sgd(0.1), "Adam": optax.adamw(0.1)}.items():
        yield f"training with {name}", training(optimizer, width=1024), None
        for kind, scanned in {"plain": False, "scanned": True}.items():
            model = Transformer(512, scanned)
            yield f"{kind} transformer with {name}", language_training(model, optimizer), None
    yield "plain decoding", decoding(Transformer(256, decode=True), 128, 2048), None
    yield "scanned decoding", decoding(Transformer(256, True, decode=True), 128, 2048), "cached"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[*targets.TPUS, *targets.GPUS])
    parser.add_argument("--write", action="store_true", help="regenerate the fixtures")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / "benchmarks"))
    found = []
    with targets.compiling_for(options.target) as sharding:
        warnings.simplefilter("error")
        for label, wrong in check(options.target, sharding, options.write):
            print(f"{label:36}{wrong or 'right'}", flush=True)
            found.append(wrong)
    print(f"{found.count('')} of {len(found)} right")
    sys.exit(any(found))


if __name__ == "__main__":
    main()
