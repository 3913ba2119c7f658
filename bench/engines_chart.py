"""The chart of the engines suite: a whole model's speed over stock, as the context grows."""

from pathlib import Path

from matplotlib.figure import Figure

from bench import chart
from bench.results import Results

_ENGINES = {"llama": "llama.cpp, Q8_0 weights", "vllm": "vLLM"}
_CONTEXTS = ("128", "1k", "4k", "8k")
_LINES = {
    "prefill": "#bf8700",
    "decode": "#1f6feb",
    "decode of 8 that share the prompt": "#1a7f37",
}


def draw(results: Results, path: Path) -> bool:
    """Writes the chart, unless the results hold none of its cases."""
    speeds = {(f.case, f.measure): f.value for f in results.figures if f.suite == "engines"}
    engines = [
        name for name in _ENGINES if any((f"{name}-{n}", "decode") in speeds for n in _CONTEXTS)
    ]
    if not engines:
        return False
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(engines), sharey=True, squeeze=False)[0]
    for engine, axes in zip(engines, panels, strict=True):
        for measure, colour in _LINES.items():
            points = {
                place: speeds[key]
                for place, context in enumerate(_CONTEXTS)
                if (key := (f"{engine}-{context}", measure)) in speeds
            }
            if points:
                axes.plot(list(points), list(points.values()), "o-", color=colour, label=measure)
        axes.axhline(1, color="#24292f", linewidth=0.6, linestyle=":")
        axes.set_title(_ENGINES[engine], loc="left", fontsize=9, weight="bold")
        axes.set_xticks(range(len(_CONTEXTS)), _CONTEXTS)
        axes.set_xlabel("tokens of context", fontsize=8)
        axes.yaxis.set_major_formatter("{x:.3g}x")
        axes.grid(axis="y", linewidth=0.3)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, frameon=False, loc="upper left")
    title = "Speed of a whole model with pagedkv, over the engine's best stock setting"
    figure.suptitle(f"{title}\n{results.cpu}, {results.threads} threads", fontsize=10)
    chart.save(figure, path)
    return True
