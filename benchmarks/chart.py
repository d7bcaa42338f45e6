"""The chart in docs/benchmarks.md."""

from pathlib import Path


def draw(rows: dict[str, list], path: Path) -> None:
    """`rows` is the table of state A on one rank."""
    from matplotlib import pyplot

    pyplot.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    names, titles = list(rows)[::-1], {0: "Training waits, in memory copies", 2: "Until durable, in raw writes"}
    for panel, (column, title) in zip(panels, titles.items(), strict=True):
        colours = ["#1f6feb" if name.startswith("ours") else "#9aa4af" for name in names]
        panel.bar_label(panel.barh(names, [rows[name][column] for name in names], color=colours), fmt=" %.1f")
        panel.set(title=title, xmargin=0.12)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
