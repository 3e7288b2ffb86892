"""Draws the README's chart from the results that `run.py --json` wrote.

python chart.py results.json ../docs/benchmarks.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# Each bar is the fastest of the systems whose names start so.
BARS = {
    "inductor": ("Inductor", "#999999"),
    "jax": ("JAX", "#56b4e9"),
    "anf": ("torch_anf", "#d55e00"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = {k: v for path in options.results for k, v in json.loads(path.read_text()).items()}

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}
    figure, axes = plt.subplots(figsize=(14, 4), layout="constrained")
    for position, (prefix, (label, colour)) in enumerate(BARS.items()):
        speeds = {}
        for column, rows in enumerate(results.values()):
            mine = [row for system, row in rows.items() if system.startswith(prefix)]
            if times := [row["step_ms"] for row in mine if "step_ms" in row]:
                speeds[column + 0.29 * (position - 1)] = rows["eager"]["step_ms"] / min(times)
        heights = [speed - 1 for speed in speeds.values()]
        bars = axes.bar(list(speeds), heights, 0.29, bottom=1, label=label, color=colour)
        axes.bar_label(
            bars, [f"{x:.0f}" if x >= 10 else f"{x:.1f}" for x in speeds.values()], size=8
        )
    axes.set(
        yscale="log", ylabel="times as fast as eager", title="One training step, on one thread"
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(range(len(results)), list(results), size=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
