"""Draws the results that `against_llama_cpp.py --json` wrote: a bar per kind of work and file. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def draw(results: list[dict]) -> Figure:
    titles = list(dict.fromkeys(title for result in results for title in result["tokens_per_second"]))
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(titles) * len(results)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(results)
    for index, result in enumerate(results):
        speeds = result["tokens_per_second"]
        places = [titles.index(title) - 0.4 + (index + 0.5) * height for title in speeds]
        ratios = [np.median(runs["jaxinfer"]) / np.median(runs["llama.cpp"]) for runs in speeds.values()]
        axes.bar_label(axes.barh(places, ratios, height, label=result["label"]), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(titles)), titles)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="jaxinfer's speed divided by llama.cpp's", title=results[0]["machine"])
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="an .svg or .png file")
    arguments = parser.parse_args()
    draw([json.loads(path.read_text()) for path in arguments.results]).savefig(arguments.output)


if __name__ == "__main__":
    main()
