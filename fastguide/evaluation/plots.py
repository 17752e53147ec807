"""Pictures, drawn without pyplot so that they touch no global state and need no display."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from fastguide.runtime.files import replacing

# Matplotlib would read a prompt's dollar signs as mathematics.
PLAIN: dict[str, Any] = {"parse_math": False}


def _label(text: str, width: int, lines: int = 3) -> str:
    return "\n".join(textwrap.wrap(text, width, max_lines=lines, placeholder=" ..."))


def _legend(figure: Figure, handles: Sequence[Any], names: Sequence[str], place: Any = "outside right upper") -> None:
    legend = figure.legend(handles, [_label(name, 32, 2) for name in names], loc=place, fontsize=8)
    for text in legend.get_texts():
        text.set(**PLAIN)


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=130)


def plot_omega(times: Sequence[float], curves: Mapping[str, Tensor], path: Path) -> None:
    """The paper's figure 2. Each curve is [steps, samples]: a line for its mean and a band for its spread."""
    figure, lines = Figure((7.5, 4)), []
    first, *others = curves.values()
    if others and all(bool((weights == first[:, :1]).all()) for weights in curves.values()):
        curves = {"every prompt": first}
    axes = figure.add_axes((0.09, 0.13, 0.57, 0.83))  # by hand, since a layout engine draws everything twice
    for weights in curves.values():
        mean, spread = weights.float().mean(1).cpu(), weights.float().std(1, correction=0).cpu()
        lines += axes.plot(times, mean, marker=".")
        axes.fill_between(times, mean - spread, mean + spread, alpha=0.15, color=lines[-1].get_color())
    # Left alone, the axis would stretch a flat curve's rounding errors over its whole height.
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0) - 0.05, max(1.05 * high, 1))
    axes.set(xlabel="time s (0 is noise, 1 is data)", ylabel="guidance weight omega")
    _legend(figure, lines, list(curves), "upper right")
    save(figure, path)


def plot_grid(rows: Mapping[str, Sequence[Tensor] | Tensor], columns: Sequence[str], path: Path) -> None:
    """One labelled row of [C, H, W] images in [0, 1] for each entry."""
    figure = Figure((1.2 + 1.3 * len(columns), 0.5 + 1.3 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (name, images) in zip(panels, rows.items(), strict=True):
        row[0].set_ylabel(_label(name, 16), rotation=0, ha="right", va="center", fontsize=8, **PLAIN)
        for panel, image in zip(row, images, strict=True):
            panel.imshow(image.float().clamp(0, 1).cpu().permute(1, 2, 0).numpy(), cmap="gray", vmin=0, vmax=1)
    for panel, name in zip(panels[0], columns, strict=True):
        panel.set_title(_label(name, 20), fontsize=7, **PLAIN)
    save(figure, path)


def plot_trade_off(
    panels: Mapping[str, Mapping[str, Sequence[tuple[float, ...]]]], x: str, y: str, path: Path, log: bool = False
) -> None:
    """Alignment against distance: a panel for each title, and in it a line of points for each name.

    A point is (x, y), or (x, y, x margin, y margin) to have error bars.
    """
    columns, rows = min(len(panels), 3), math.ceil(len(panels) / 3)
    figure = Figure((3 + 4 * columns, 4 * rows), layout="constrained")
    lines: dict[str, Any] = {}
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for name, points in curves.items():
            index = list(lines).index(name) if name in lines else len(lines)
            color, marker = f"C{index % 10}", "osD^v<>"[index // 10 % 7]
            values: dict[str, Any] = dict(zip(("x", "y", "xerr", "yerr"), zip(*points, strict=True), strict=False))
            lines[name] = axes.errorbar(**values, color=color, marker=marker, markersize=4, elinewidth=0.8, capsize=2)
        axes.set(xlabel=x, ylabel=y, yscale="log" if log else "linear", title=title)
    _legend(figure, list(lines.values()), list(lines))
    save(figure, path)
