"""Draws docs/speed.svg from the tables of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot, rcParams

DOCS = Path(__file__).parents[1] / "docs"
ENGINES = {"inferq": "#d1342b", "llama.cpp": "#555f6b", "OpenVINO GenAI": "#a9b2bc"}


def main() -> None:
    row = r"^\| (standard[^|]*) \| (\d+) \|" + r" ([\d.]+)[^|]*\|" * len(ENGINES)
    rows = re.findall(row, (DOCS / "performance.md").read_text(), re.M)
    titles = list(dict.fromkeys(row[0] for row in rows))
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "inferq"})
    figure, (panels,) = pyplot.subplots(
        1,
        len(titles),
        figsize=(5 * len(titles), 3.2),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for title, panel in zip(titles, panels, strict=True):
        own = [row[1:] for row in rows if row[0] == title]
        for column, (engine, colour) in enumerate(ENGINES.items(), 1):
            places = [place + 0.28 * (column - 2) for place in range(len(own))]
            speeds = [float(row[column]) for row in own]
            panel.bar_label(panel.bar(places, speeds, 0.26, label=engine, color=colour), fmt="%.0f")
        panel.set_xticks(range(len(own)), [row[0] for row in own])
        panel.set(title=title, xlabel="streams")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].margins(y=0.15)
    panels[0].set_ylabel("output tokens a second")
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
