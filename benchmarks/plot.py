"""One panel of bars for each kind of work."""

from pathlib import Path


def draw(rates: dict[str, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    heights = [len(each) + 1 for each in rates.values()]
    figure, panels = plt.subplots(
        len(rates), figsize=(7, 6), height_ratios=heights, layout="constrained"
    )
    for panel, (work, found) in zip(panels, rates.items(), strict=True):
        names = sorted(found, key=found.get)
        colors = ["#1f6feb" if name == "EnvShard" else "#afb8c1" for name in names]
        bars = panel.barh(names, [found[name] for name in names], color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(f"{work}: steps a second", loc="left", fontweight="bold")
        panel.margins(x=0.15)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    Path(path).parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
