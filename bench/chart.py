"""The chart of the kernels: every side's speed on the decode and prefill cases."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.results import Results, Timing
from bench.session import BASELINE, OURS

_NAMES = {
    "pytorch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "vllm": "vLLM",
}
_LIMITS = {"decode": "bare read", "prefill": "FMA peak"}
_OURS, _PEER, _INK = "#1f6feb", "#aab2bd", "#24292f"


def _label(timing: Timing) -> str:
    if timing.side in (OURS, BASELINE):
        return f"{timing.side} {timing.storage}"
    return _NAMES.get(timing.side, timing.side) + " (AMX)" * timing.amx


def draw(results: Results, path: Path) -> bool:
    """Writes the chart, unless the results hold none of its cases."""
    panels: dict[tuple[str, str], list[Timing]] = {}
    for timing in results.timings:
        if timing.suite in _LIMITS:
            panels.setdefault((timing.suite, timing.work), []).append(timing)
    if not panels:
        return False
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(9, 0.6 + 1.9 * rows), layout="constrained")
    for index, ((suite, work), timings) in enumerate(panels.items()):
        ms = {_label(timing): 1e3 * statistics.median(timing.seconds) for timing in timings}
        limits = {name: ms.pop(name) for name in _LIMITS.values()}
        sides = sorted(ms, key=ms.__getitem__, reverse=True)
        shares = [100 * limits[_LIMITS[suite]] / ms[side] for side in sides]
        axes = figure.add_subplot(rows, columns, index + 1)
        colours = [_OURS if side.startswith("pagedkv") else _PEER for side in sides]
        bars = axes.barh(sides, shares, color=colours)
        axes.bar_label(bars, [f"{ms[side]:.3g} ms" for side in sides], padding=3, fontsize=8)
        axes.set_title(f"{suite.capitalize()} {work}", loc="left", fontsize=9, weight="bold")
        axes.set_xlim(0, max(100, *shares) * 1.15)
        axes.set_xticks([0, 50, 100], ["0", "50%", _LIMITS[suite]])
        axes.axvline(100, color=_INK, linewidth=0.6, linestyle=":")
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = "Speed of one attention layer, each peer at its best: longer is faster"
    figure.suptitle(f"{title}\n{results.cpu}, {results.threads} threads", fontsize=10)
    save(figure, path)
    return True


def save(figure: Figure, path: Path) -> None:
    # Text stays text and nothing is dated, so that equal results give an equal, small file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pagedkv"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
