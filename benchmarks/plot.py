"""The README's plot, from what `benchmarks.memory` writes."""

import numpy as np

COLOURS = {
    "stock TVM": "#8c8c8c",
    "CuPy": "#c9b37e",
    "PyTorch eager": "#e69f00",
    "Inductor": "#cc79a7",
    "memaccess": "#0072b2",
}


def plot_bandwidth(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    rows, copy = results["eight"], results["copy_gb_per_s"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for number, (name, colour) in enumerate(COLOURS.items()):
        shares = [row["bytes"] / row["times"][name]["micros"] / 10 / copy for row in rows]
        axes.bar(places + (number - 2) * 0.17, shares, 0.17, label=name, color=colour)
    axes.axhline(100, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(places, ["\n".join(row["kernel"].rsplit(" ", 1)) for row in rows])
    axes.set_ylabel("% of a copy's speed")
    axes.set_title(f"{results['device']}, where a copy runs at {copy:.0f} GB/s", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
