"""Measures stateops beside the JAX idioms and a plain copy, and checks that the results agree."""

import argparse
import dataclasses
import json
import os
import platform
from pathlib import Path

import attention
import buffers
import copies
import embeddings
import jax
import layers
import loop_gradients
import paged
import prompts
import rewrites
import scaling
import sharded
import steps
import updates
import verdicts
import whole_programs
from tqdm import tqdm

SUITES = {
    "ragged": copies.ragged,
    "read": copies.consumed,
    "backward": copies.backward,
    "row": copies.one_row,
    "core": copies.one_core,
    "growth": copies.growth,
    "gradient": copies.gradient,
    "vmap": copies.batched,
    "compile": copies.compilation,
    "call": steps.call,
    "store": steps.store,
    "sharded": sharded.memory,
    "capacity": buffers.capacity,
    "push": buffers.push,
    "runs": buffers.runs,
    "at": updates.at,
    "at-gradient": updates.gradients,
    "order": buffers.order,
    "attend": attention.one_query,
    "attend-options": attention.options,
    "attend-compile": attention.compilation,
    "attend-prompt": prompts.prefill,
    "attend-gradient": prompts.gradient,
    "attend-capacity": prompts.spare_capacity,
    "attend-window": prompts.window,
    "paged": paged.steps,
    "prefill": layers.prefill,
    "decode": layers.decode,
    "nnx": layers.nnx_call,
    "verdicts": verdicts.growth,
    "analysis": verdicts.analysis,
    "blocks": whole_programs.overhead,
    "in_place_traps": rewrites.cured_traps,
    "in_place_decode": rewrites.decode,
    "in_place_replay": rewrites.replay,
    "in_place_gradients": rewrites.gradients,
    "in_place_growth": scaling.growth,
    "in_place_compile": scaling.compilation,
    "embedding-growth": embeddings.growth,
    "embedding-traffic": embeddings.traffic,
    "embedding-torch": embeddings.peers,
    "undo-memory": loop_gradients.memory,
    "undo-torch": loop_gradients.speed,
    "backward-growth": loop_gradients.growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SUITES,
        default=[name for name in SUITES if not name.endswith("-torch")],
        metavar="SUITE",
        help=", ".join(SUITES) + ". Those that end in -torch need PyTorch, and run only by name.",
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    machine = {
        "jax": jax.__version__,
        "python": platform.python_version(),
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
    }
    rows = []
    with tqdm(options.only, unit="suite") as progress:
        for suite in progress:
            progress.set_description(suite)
            for row in SUITES[suite]():
                rows.append(row)
                progress.set_postfix_str(row.measure)

    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    width = max(len(row.measure) for row in rows)
    for row in rows:
        print(row.line(width))
    judged = [row.verdict for row in rows if row.verdict]
    print(f"{judged.count('met')} of {len(judged)} targets met")
    if options.json:
        figures = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in rows]
        text = json.dumps(machine | {"rows": figures}, indent=2, default=float)
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
