"""Draws the README's chart from the figures that `run.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

GREY = "#808080"  # reads on light and dark pages
BARS = {
    "grad of scan: speed-up over .at[].set": "grad of a scan of writes, against .at[].set",
    "prefill of 256 tokens, 8 x 256 rows: stock Flax / ours": "prefill, against Flax's cache",
    "decode step: stock Flax / ours": "decode step, against Flax's cache",
    "100-leaf NNX step: nnx.jit / ours": "NNX call, against nnx.jit",
    **{
        f"{name} float32 / fastest idiom": f"ragged copy “{name}”, against the best idiom"
        for name in ("tokens", "sparse", "tiny", "decode", "prefill", "pack")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    figures = json.loads(options.figures.read_text())
    values = {row["measure"]: row["value"] for row in figures["rows"]}
    speedups = [1 / values[key] if "idiom" in key else values[key] for key in BARS]

    colours = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
    plt.rcParams.update(dict.fromkeys(colours, GREY) | {"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    fills = ["#3b82f6" if x > 1 else "#e8710a" for x in speedups]
    axes.barh(list(BARS.values()), [x - 1 for x in speedups], left=1, color=fills)
    for i, x in enumerate(speedups):
        axes.text(max(x, 1) * 1.08, i, f"{x:.0f}" if x >= 10 else f"{x:.2g}", va="center")
    label = f"times as fast, on {figures['cores']} CPU cores with jax {figures['jax']}"
    axes.set(xscale="log", xlim=(0.5, 2 * max(speedups)), xlabel=label)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color=GREY, linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.savefig(options.chart, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
