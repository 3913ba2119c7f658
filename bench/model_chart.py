"""The README's chart: a whole model's speed in each engine, over the best that stock can do."""

from pathlib import Path

from matplotlib.figure import Figure

from bench import chart
from bench.results import Results

_TRANSFORMERS, _LLAMA, _VLLM = "#1f6feb", "#bf8700", "#1a7f37"
# The case, the start of the measure, the format if a case has several, the label and the colour.
_BARS = (
    ("generate-bf16", "speed", "bfloat16", "Transformers: decoding in bfloat16", _TRANSFORMERS),
    ("generate", "speed", "float32", "Transformers: decoding in float32", _TRANSFORMERS),
    ("samples-repeated", "speed", "float32", "Transformers: 16 samples in float32", _TRANSFORMERS),
    ("llama-4k", "prefill", None, "llama.cpp: reading the prompt", _LLAMA),
    ("llama-4k", "decode", None, "llama.cpp: decoding", _LLAMA),
    ("vllm-4k", "prefill", None, "vLLM: reading the prompt", _VLLM),
    ("vllm-4k", "decode", None, "vLLM: decoding", _VLLM),
    ("vllm-4k", "decode of 8", None, "vLLM: decoding 8 that share the prompt", _VLLM),
)


def draw(results: Results, path: Path) -> bool:
    """Writes the chart, unless the results hold none of its cases."""
    bars = []
    for case, measure, format, label, colour in _BARS:
        fitting = [
            figure
            for figure in results.figures
            if figure.case == case
            and figure.measure.startswith(measure)
            and format in (None, figure.format)
        ]
        if fitting:
            bars.append((label, min(fitting, key=lambda each: len(each.measure)).value, colour))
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
