"""The README's chart: a whole model's speed in each engine, over the best that stock can do."""

from pathlib import Path

from matplotlib.figure import Figure

from bench import chart
from bench.results import Results

_OVER_STOCK = "speed over stock Transformers"
_OVER_SHARED_PREFILL = "speed over stock with one shared prefill"
# Each engine has a colour. Each bar has a label, and its figure's case, measure and format. A case
# of llama.cpp or vLLM has one format, and vLLM's depends on the CPU.
_BARS: dict[tuple[str, str], dict[str, tuple[str, ...]]] = {
    ("Transformers", "#1f6feb"): {
        "decoding in bfloat16": ("generate-bf16", _OVER_STOCK, "bfloat16"),
        "decoding in float32": ("generate", _OVER_STOCK, "float32"),
        "16 samples in float32": ("samples-repeated", _OVER_SHARED_PREFILL, "float32"),
    },
    ("llama.cpp", "#bf8700"): {
        "reading the prompt": ("llama-4k", "prefill"),
        "decoding": ("llama-4k", "decode"),
    },
    ("vLLM", "#1a7f37"): {
        "reading the prompt": ("vllm-4k", "prefill"),
        "decoding": ("vllm-4k", "decode"),
        "decoding 8 that share the prompt": ("vllm-4k", "decode of 8 that share the prompt"),
    },
}


def draw(results: Results, path: Path) -> bool:
    """Writes the chart, unless the results hold none of its cases."""
    values = {
        key: f.value
        for f in results.figures
        for key in [(f.case, f.measure), (f.case, f.measure, f.format)]
    }
    bars = [
        (f"{engine}: {label}", values[key], colour)
        for (engine, colour), keys in _BARS.items()
        for label, key in keys.items()
        if key in values
    ]
    if not bars:
        return False
    labels, speeds, colours = zip(*reversed(bars), strict=True)
    figure = Figure(figsize=(8, 1.1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.add_subplot()
    axes.bar_label(axes.barh(labels, speeds, color=colours), fmt="%.2fx", padding=3, fontsize=9)
    axes.axvline(1, color="#24292f", linewidth=0.8, linestyle=":")
    axes.set_xticks([1], ["stock at its best"])
    axes.margins(x=0.08)
    axes.tick_params(labelsize=9, length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = "Speed of a whole model with pagedkv, at a context of 4,096 tokens"
    figure.suptitle(f"{title}\n{results.cpu}, {results.threads} threads", fontsize=10)
    chart.save(figure, path)
    return True
