"""Draws the README's picture, docs/speed.svg, from what `throughput` and `token_throughput` last measured."""

from typing import NamedTuple

import matplotlib.pyplot as plt
import records
from corpora import ROOT
from matplotlib.axes import Axes
from matplotlib.patches import Patch

TARGET = ROOT / "docs/speed.svg"
WORKERS = (0, 2)
OUR_COLOURS, THEIR_COLOURS = ("#8fb8ea", "#1a5fb4"), ("#c9ccd1", "#6f757d")
BAR = 0.42  # Of the distance from one loader to the next.
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 10}


class Panel(NamedTuple):
    """For each label, ours first, `loaders` has the names of that loader's set-ups. The fastest of them is drawn."""

    case: str
    title: str
    loaders: dict[str, list[str]]


SPEECH = {
    "tarred_datasets": ["Ours"],
    "DALI": ["DALI"],
    "WebDataset": ["WebDataset"],
    "Lhotse": ["Lhotse 2.0"],
    "NeMo": ["NeMo's classes", "NeMo's Lhotse"],
}
TOKENS = {
    "tarred_datasets": ["Ours, on Megatron's files"],
    "LitData": ["LitData", "LitData, in threads"],
    "Mosaic": ["Mosaic"],
    "Megatron": ["Megatron"],
}
PANELS = [
    Panel("wav_12s", "WAV: seconds of audio a second", SPEECH),
    Panel("flac_12s", "FLAC: seconds of audio a second", SPEECH),
    Panel("opus_12s", "Opus: seconds of audio a second", SPEECH),
    Panel("tokens", "Text: million tokens a second", TOKENS),
]


def speeds(panel: Panel, workers: int) -> list[float]:
    measured = records.load(panel.case, workers)
    if missing := [label for label, names in panel.loaders.items() if measured.keys().isdisjoint(names)]:
        raise SystemExit(
            f"No run has measured {missing[0]} on {panel.case} with {workers} workers. "
            "Run: make bench BENCHMARKS='throughput token_throughput picture'"
        )
    return [max(measured.get(name, 0) for name in names) for names in panel.loaders.values()]


def draw(axes: Axes, panel: Panel) -> None:
    places = range(len(panel.loaders))
    for at, workers in enumerate(WORKERS):
        colours = [OUR_COLOURS[at] if place == 0 else THEIR_COLOURS[at] for place in places]
        bars = axes.barh([place + (at - 0.5) * BAR for place in places], speeds(panel, workers), BAR, color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8.5)
    axes.set_title(panel.title, loc="left", fontsize=10, fontweight="bold")
    axes.set_yticks(places, list(panel.loaders))
    axes.invert_yaxis()
    axes.margins(x=0.2, y=0.02)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    with plt.rc_context(STYLE):
        figure, grid = plt.subplots(2, 2, figsize=(9, 4.6), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
        for axes, panel in zip(grid.flat, PANELS, strict=True):
            draw(axes, panel)
        key = [Patch(color=colour, label=f"{n} workers") for n, colour in zip(WORKERS, THEIR_COLOURS, strict=True)]
        figure.legend(handles=key, loc="outside lower right", ncols=len(key), frameon=False)
        figure.savefig(TARGET, metadata={"Date": None, "Creator": None})
    print(f"Drew {TARGET.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
