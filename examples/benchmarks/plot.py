"""Draws what race.py measured."""

from matplotlib.figure import Figure

TITLES = {"towers": "Towers: 1,024 worlds of 20 boxes", "warehouse": "Warehouse: one world of 10,000 boxes"}
LINES = {
    "step": {"label": "jaxsleep, a loop of step", "color": "tab:blue", "linestyle": "--", "marker": "o"},
    "advance": {"label": "jaxsleep, advance", "color": "tab:blue", "marker": "o"},
    "Rapier": {"label": "Rapier", "color": "tab:orange", "marker": "s"},
    "MuJoCo": {"label": "MuJoCo", "color": "tab:gray", "marker": "^"},
}


def plot_costs(races: dict[str, dict[str, float]], path: str) -> None:
    """On logarithmic axes, so without the scene in which everything sleeps."""
    figure = Figure((9, 3.6), layout="constrained")
    for axes, (scene, ms) in zip(figure.subplots(1, len(races), sharey=True), races.items(), strict=True):
        shares = sorted({int(name.split("%")[0]) for name in ms} - {0})
        for engine, style in LINES.items():
            if f"100% {engine}" in ms:
                axes.loglog(shares, [ms[f"{share}% {engine}"] for share in shares], **style)
        axes.set(title=TITLES[scene], xlabel="bodies awake")
        axes.set_xticks(shares, [f"{share}%" for share in shares])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("ms per step")
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)
