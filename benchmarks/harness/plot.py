"""The README's plot, from what the zoo's runner measures."""

AHEAD, BEHIND = "#0072b2", "#d55e00"


def plot_speed_ups(ratios, device, path):
    """`ratios` has each model's speed over that of the better of eager PyTorch and `torch.compile`."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.9 + 0.19 * len(ratios)), layout="constrained")
    axes, colours = figure.subplots(), [AHEAD if ratio >= 1 else BEHIND for ratio in ratios.values()]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.invert_yaxis()
    axes.set_xlabel(f"speed in a CUDA graph over the better of eager PyTorch and Inductor, on an {device}")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
