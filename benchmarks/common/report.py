"""The command-line options and the output format of the timing scripts."""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from .timing import describe_hardware, format_duration


@dataclass(frozen=True)
class Measurement:
    """The time of focusops on one case, and optionally the time of a baseline."""

    group: str
    case: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The speedup over the baseline, or None without a baseline."""
        return self.baseline_seconds and self.baseline_seconds / self.seconds


def compare_with_fastest(
    group: str, case: str, seconds: float, baseline_times: dict[str, float]
) -> Measurement:
    """Return a measurement whose baseline is the fastest entry of `baseline_times`."""
    if not baseline_times:
        return Measurement(group, case, seconds)
    fastest = min(baseline_times, key=baseline_times.__getitem__)
    return Measurement(group, case, seconds, fastest, baseline_times[fastest])


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that `report_measurements` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu (default) or cuda")
    parser.add_argument(
        "--threads", type=int, default=1, help="thread count of every library (default: 1)"
    )
    parser.add_argument("--json", type=Path, help="output path of the results as JSON")
    parser.add_argument("--plot", type=Path, help="output path of a bar chart (.png or .svg)")
    return parser


def report_measurements(options: argparse.Namespace, measurements: Iterable[Measurement]) -> None:
    """Print each measurement as it is produced, then print a summary and save the output files."""
    if options.threads < 1:
        raise SystemExit(f"--threads must be at least 1, got {options.threads}")
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(f"--device {options.device} requires a GPU, but CUDA is not available")
    torch.set_num_threads(options.threads)
    hardware = describe_hardware(options.device)
    print(hardware)
    print(f"{'':44}{'focusops':>11}{'baseline':>11}{'ratio':>8}")
    rows: list[Measurement] = []
    for row in measurements:
        if not rows or rows[-1].group != row.group:
            print(row.group)
        print(_format_row(row), flush=True)
        rows.append(row)

    compared = [row for row in rows if row.ratio]
    groups = {name: list(group) for name, group in itertools.groupby(compared, lambda r: r.group)}
    print("\nRatios: geometric mean (minimum)" if groups else "\nNo baseline was timed.")
    for name, group in groups.items():
        ratios = [row.ratio for row in group]
        print(f"  {name:60}{statistics.geometric_mean(ratios):7.2f}x ({min(ratios):.2f}x)")
    if options.json:
        records = [{**asdict(row), "ratio": row.ratio} for row in rows]
        options.json.write_text(json.dumps({"hardware": hardware, "rows": records}, indent=1))
    if options.plot:
        _save_plot(groups, hardware, options.plot)


def _format_row(row: Measurement) -> str:
    comparison = ""
    if row.baseline_seconds:
        comparison = f"{format_duration(row.baseline_seconds):>11}{row.ratio:7.1f}x"
    duration = format_duration(row.seconds)
    return f"  {row.case:42}{duration:>11}{comparison:19}  {row.baseline} {row.note}".rstrip()


def _save_plot(groups: dict[str, list[Measurement]], hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = [row.case for group in groups.values() for row in group]
    figure = Figure(figsize=(8, 1.6 + 0.2 * len(cases)), layout="constrained")
    axes = figure.subplots()
    start = 0
    for name, group in groups.items():
        bars = axes.barh(range(start, start + len(group)), [row.ratio for row in group], label=name)
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        start += len(group)
    axes.set_yticks(range(len(cases)), cases, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="speedup over the fastest baseline", ylim=(len(cases) - 0.4, -0.6))
    axes.margins(x=0.08)
    axes.set_title(hardware, fontsize=9)
    figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
