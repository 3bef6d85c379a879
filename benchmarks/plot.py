"""Bandwidth against row length, for the sums over the last of two dims."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .cases import Case
from .measure import Measurement

_LABELS = {"auto": "torch_reduce_ops", "eager": "torch", "compiled": "torch.compile"}
_SMALLEST_BYTES = 64 << 20


def is_plotted(case: Case) -> bool:
    rows = case.dims == (1,) and len(case.shape) == 2 and not case.layout
    return case.op == "sum" and rows and case.input_bytes >= _SMALLEST_BYTES


def plot(measurements: Sequence[Measurement], device_name: str, path: Path) -> None:
    """A panel for each dtype."""
    from matplotlib.figure import Figure

    panels: dict[str, list[tuple[int, Measurement]]] = {}
    for each in measurements:
        if is_plotted(case := Case.parse(each.case)):
            panels.setdefault(str(case.dtype).removeprefix("torch."), []).append((case.shape[1], each))
    figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (dtype, points) in zip(all_axes, panels.items(), strict=True):
        points.sort(key=lambda point: point[0])
        lengths = [length for length, _ in points]
        axes.plot(lengths, [each.moved_bytes / each.floor / 1e3 for _, each in points], "k:", label="floor")
        for place, name in enumerate(points[0][1].microseconds):
            speeds = [each.moved_bytes / each.microseconds[name] / 1e3 for _, each in points]
            axes.plot(lengths, speeds, ".-", label=_LABELS.get(name, name), zorder=10 - place)
        axes.set_xscale("log", base=2)
        axes.set(title=f"sum of {dtype} rows", xlabel="row length")
        axes.grid(alpha=0.3)
    all_axes[0].set(ylabel="GB/s read and written", ylim=0)
    all_axes[0].legend(loc="lower right", title=device_name)
    figure.savefig(path, dpi=110)
