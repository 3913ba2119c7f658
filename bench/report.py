"""Results as tables, for a terminal or for Markdown."""

import itertools
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

from tabulate import tabulate

from bench.estimate import CONFIDENCE, NOISY
from bench.results import Figure, Results, Timing
from bench.suites import SUITES

_MARKED = re.compile(r"(<!-- figures -->\n).*?(<!-- end of figures -->)", re.DOTALL)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _amount(value: float | None, unit: str, prefix: str = "") -> str:
    return "" if value is None else prefix + _number(value * (100 if unit == "%" else 1)) + unit


def _interval(f: Figure) -> str:
    ends = " to ".join(_amount(end, f.unit) for end in f.interval or ())
    return f"{ends}, noisy".lstrip(", ") if f.noisy else ends


def _figure_row(f: Figure) -> dict[str, str]:
    return {
        "Case": f.case,
        "Format": f.format,
        "Measure": f.measure,
        "Result": _amount(f.value, f.unit),
        "Interval": _interval(f),
        "Target": _amount(f.at_least, f.unit, "≥ ") or _amount(f.at_most, f.unit, "≤ "),
        "Met": "" if f.met is None else ("yes" if f.met else "NO") + "?" * (not f.sure),
        "Aim": _amount(f.aim, f.unit),
        "Against": f.against,
    }


def _timing_row(t: Timing) -> dict[str, str]:
    median = statistics.median(t.seconds)
    spread = (max(t.seconds) - min(t.seconds)) / median
    return {
        "Case": t.case,
        "Work": t.work,
        "Side": t.side,
        "Way": t.way + " (AMX: sets no target)" * t.amx,
        "ms": _number(median * 1e3),
        "Range": f"{spread:.0%} in {len(t.seconds)}" if len(t.seconds) > 1 else "one run",
        "GB/s": _number(t.bytes / median / 1e9) if t.bytes else "",
        "GFLOP/s": _number(t.flop / median / 1e9) if t.flop else "",
        "Error": "" if t.error is None else f"{t.error:.0e}",
    }


def _table(rows: Iterable[dict[str, str]], style: str) -> str:
    """Keeps the rows of a case together and names it once. Leaves out empty columns."""
    rows = list(rows)
    cases = [row["Case"] for row in rows]
    rows.sort(key=lambda row: cases.index(row["Case"]))
    for above, row in reversed(list(itertools.pairwise(rows))):
        if row["Case"] == above["Case"]:
            row.update(Case="", Work="")
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    cells = [[row[name] for name in columns] for row in rows]
    return str(tabulate(cells, columns, tablefmt=style, disable_numparse=True))


def render(results: Results, *, markdown: bool = False) -> str:
    style = "github" if markdown else "simple"
    versions = ", ".join(f"{side} {version}" for side, version in results.versions.items())
    threads = f", {results.threads} threads" if results.threads else ""
    parts = [f"{results.cpu}{threads}. {versions}".strip()]
    if markdown:
        parts.append("Measured by " + "; ".join(f"`{line}`" for line in results.commands) + ".")
    for suite in SUITES:
        figures = [_figure_row(figure) for figure in results.figures if figure.suite == suite]
        timings = [_timing_row(timing) for timing in results.timings if timing.suite == suite]
        if figures or timings:
            parts.append(f"### {suite.capitalize()}" if markdown else f"== {suite} ==")
        if timings and not markdown:
            parts.append(_table(timings, style))
        if figures:
            parts.append(_table(figures, style))
        if timings and markdown:
            table = _table(timings, style)
            parts.append(f"<details><summary>Times</summary>\n\n{table}\n\n</details>")
    parts += [f"Skipped {what}: {why}" for what, why in results.skipped.items()]
    parts += [f"FAILED {failure}" for failure in results.failures]
    verdicts = [figure.met for figure in results.figures if figure.met is not None]
    parts.append(f"{sum(verdicts)} of {len(verdicts)} targets met.")
    if unsure := sum(f.met is not None and not f.sure for f in results.figures):
        parts[-1] += f" For the {unsure} with a question mark, the target may lie on either side."
    if noisy := sum(figure.noisy for figure in results.figures):
        parts.append(
            f"NOISY: {noisy} of {len(results.figures)} figures cannot be judged to {NOISY:.0%} "
            f"at {CONFIDENCE:.0%} confidence. Give more --rounds, or find a quieter machine."
        )
    return "\n\n".join(parts) + "\n"


def update_page(page: Path, results: Results) -> None:
    tables = render(results, markdown=True)
    text, count = _MARKED.subn(lambda match: match[1] + tables + match[2], page.read_text())
    if count != 1:
        raise ValueError(f"{page} needs one <!-- figures --> and one <!-- end of figures --> line")
    page.write_text(text)
