"""The runs of NCCL and PyTorch, and all-to-all flows, as rows of a report."""

from collections.abc import Iterable, Iterator, Sequence

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.findings.symptoms import NO_CONTROL, SHARED_MEMORY_SHORT, collective_text
from p2ptui.diagnosis.speed import typical
from p2ptui.diagnosis.speed.bus_bandwidth import (
    dip_of,
    is_below_its_range,
    is_beyond_pcie,
    range_text,
    slowness,
    why_not_judged,
)
from p2ptui.diagnosis.speed.published import NO_REFERENCE
from p2ptui.model.collectives import PYTORCH, Collective, P2pSetting, operation_name
from p2ptui.model.formatting import counted, gpu_names, pair_names, rate_text, size_text
from p2ptui.model.results import QUICK_BYTES
from p2ptui.report.lines import Line, Span, line, marked, wrapped
from p2ptui.report.marks import SLOW_MARK, STATE_MARKS
from p2ptui.report.plots import sweep_plot
from p2ptui.report.summary import spread_text

_SETTING_NAMES: dict[P2pSetting, str] = {
    "off": "P2P off",
    "default": "default",
    "on": "forced on",
    "ipc": "by IPC",
    "switch": "level PXB",
    "nvlink": "level NVL",
    "channels": "channels",
    "on-channels": "on+chans",
}
_LEAD_COLUMNS = 12


def nccl_lines(
    analysis: Analysis, width: int, gpus: tuple[int, ...] | None = None, every_plot: bool = False
) -> list[Line]:
    """NCCL's runs on the given GPUs, or by default on each set of GPUs that was tested."""
    runs = [run for run in analysis.snapshot.collectives if run.gpus == gpus or (gpus is None and not run.narrows)]
    lines: list[Line] = []
    for group in dict.fromkeys((run.gpus, run.tool == PYTORCH) for run in runs):
        own = [run for run in runs if (run.gpus, run.tool == PYTORCH) == group]
        is_plotted = every_plot or own[0].tool != PYTORCH or all(run.tool == PYTORCH for run in runs)
        lines += [*_outcome_rows(analysis, own, width), *(_plots(own, width, every_plot) if is_plotted else ())]
    if gpus is None:
        lines += [*_narrowed(analysis, width), *_logged_transports(analysis, width)]
    return lines


def _outcome_rows(analysis: Analysis, runs: Sequence[Collective], width: int) -> Iterator[Line]:
    ops = list(dict.fromkeys(operation_name(run.op) for run in runs))
    what = "" if runs[0].tool == PYTORCH else f": {', '.join(ops)}"
    how = "a process each" if runs[0].is_own else f"by {runs[0].tool}"
    yield from wrapped(f"{_software(analysis, runs)}{what} on {gpu_names(runs[0].gpus)}, {how}", width, "dim")
    for run in runs:
        mark = _mark(analysis, run)
        outcome = f"{operation_name(run.op)}: {_outcome(analysis, run)}" if len(ops) > 1 else _outcome(analysis, run)
        lead = Span(f"{mark.text} {_SETTING_NAMES[run.p2p]}".ljust(_LEAD_COLUMNS), mark.role)
        yield from wrapped(outcome, width, "", lead)
        # Our own figure needs no remark, unless its tick would stand beside a higher published one.
        is_low = is_below_its_range(analysis, run) and not (why_not_judged(analysis, run) or slowness(analysis, run))
        if run.busbw_gbps and not run.failed and (is_low or not run.is_own):
            yield from wrapped(_whether_normal(analysis, run), width, "", Span(" " * _LEAD_COLUMNS))


def _software(analysis: Analysis, runs: Sequence[Collective]) -> str:
    def named(name: str, versions: Iterable[str | None]) -> str:
        return f"{name} {' and '.join(dict.fromkeys(filter(None, versions)))}".strip()

    is_pytorch = runs[0].tool == PYTORCH
    if analysis.snapshot.source == "simulated":
        return f"A SIMULATED model of {'PyTorch' if is_pytorch else 'NCCL'}"
    nccl = named("NCCL", (run.nccl_version for run in runs))
    return f"{named('PyTorch', (run.torch_version for run in runs))} with {nccl}" if is_pytorch else nccl


def _plots(runs: Sequence[Collective], width: int, every_plot: bool) -> Iterator[Line]:
    passes = [run for run in runs if run.verdict == "pass" and len(run.sweep) > 1]
    passes.sort(key=lambda run: run.p2p != "default")
    for run in passes if every_plot else passes[:1]:
        yield line(Span(f"Bus bandwidth by size, {_SETTING_NAMES[run.p2p]}", "dim"))
        expected = run.expected_busbw_range_gbps
        yield from sweep_plot(run.sweep, expected[1] if expected else 0.0, expected)
    if every_plot and (library := next((run.library for run in runs if run.library), None)):
        yield from wrapped(f"{'Python' if runs[0].tool == PYTORCH else 'Library'}: {library}", width, "dim")


def _whether_normal(analysis: Analysis, run: Collective) -> str:
    if needed := why_not_judged(analysis, run):
        by_nvlink = "That is more than PCIe gives, so the NVLinks are in use. " if is_beyond_pcie(analysis, run) else ""
        return f"{by_nvlink}To tell whether that is normal takes {needed}."
    if why := slowness(analysis, run):
        return f"That is {'slow, ' * why.startswith(('where', 'against'))}{why.removeprefix('which is ')}."
    if is_below_its_range(analysis, run):
        return "That is low for the hardware shown, though not low enough for a warning."
    if dip := dip_of(analysis, run):
        return f"At {size_text(dip.size_bytes)} it dips to {rate_text(dip.gbps)} GB/s: see whether a second run does."
    return f"That is {'normal for the hardware shown' if run.typical_busbw_gbps else 'within what its links allow'}."


def _logged_transports(analysis: Analysis, width: int) -> list[Line]:
    by_transport: dict[str, list[tuple[int, int]]] = {}
    for pair in analysis.pairs:
        if pair.nccl_transport:
            by_transport.setdefault(pair.nccl_transport, []).append((pair.a, pair.b))
    uses = "; ".join(f"{transport} on {pair_names(pairs)}" for transport, pairs in by_transport.items())
    return wrapped(f"NCCL's log shows {uses}.", width) if uses else []


def _mark(analysis: Analysis, run: Collective) -> Span:
    if slowness(analysis, run):
        return SLOW_MARK
    if run.verdict in ("pass", "unchecked"):
        return STATE_MARKS["verified" if run.verdict == "pass" else "unchecked"]
    return STATE_MARKS["error" if run.failed else "skipped"]


def _outcome(analysis: Analysis, run: Collective) -> str:
    via = f"via {', '.join(run.transports)}" if run.transports else None
    if run.ignored_p2p_off:
        via = "; ".join(filter(None, (via, f"it {NO_CONTROL}")))
    if run.lacked_shared_memory:
        return f"could not run, since {SHARED_MEMORY_SHORT}: {run.reason}"
    if run.verdict not in ("pass", "unchecked"):
        size = f" at {size_text(run.size_bytes)}" if run.failed and run.size_bytes else ""
        where = " in start-up" if run.failed_in == "start-up" else size
        return "; ".join(filter(None, (f"{run.verdict}{where}: {run.reason or 'no reason given'}", via)))
    expected = run.expected_busbw_range_gbps
    parts = [
        f"{rate_text(run.busbw_gbps)} GB/s at {size_text(run.size_bytes or 0)}" if run.busbw_gbps else "passed",
        _beside_published(analysis, run),
        f"{range_text(expected)} expected" if expected and not run.typical_busbw_gbps else None,
        f"{run.latency_us:,.0f} us at {size_text(run.sweep[0].size_bytes)}" if run.latency_us and run.sweep else None,
        via or ("its log names no transport" if run.is_own else None),
        "no data checked" if run.verdict == "unchecked" else None,
        run.reason,
    ]
    return "; ".join(filter(None, parts))


def _beside_published(analysis: Analysis, run: Collective) -> str | None:
    if like_it := typical.of_all_reduce(analysis, run):
        return str(like_it)
    is_known = run.expected_busbw_range_gbps and (run.size_bytes or 0) >= QUICK_BYTES  # else more is to be said
    return NO_REFERENCE if is_known and run.busbw_gbps and run.p2p != "off" else None


def _narrowed(analysis: Analysis, width: int) -> Iterator[Line]:
    runs = [run for run in analysis.snapshot.collectives if run.narrows]
    for run in (run for run in runs if run.verdict != "pass"):
        yield from marked(_mark(analysis, run), collective_text(run), width)
    if passed := sorted({(run.gpus[0], run.gpus[1]) for run in runs if run.verdict == "pass"}):
        yield from wrapped(f"Two at a time, NCCL passed on {pair_names(passed)}.", width, "", Span("✓ ", "good"))


def all_to_all_lines(analysis: Analysis, width: int) -> Iterator[Line]:
    for run in analysis.all_to_alls:
        rates = [flow.gbps for flow in run.flows]
        cause = "only a limit inside the CPU explains that" if run.strained else "that is normal for shared links"
        verdict = f"{len(run.collapsed)} collapsed" if run.collapsed else cause
        mark = SLOW_MARK if run.collapsed else STATE_MARKS["verified"]
        text = f"All to all, {counted(len(rates), run.way[:-1])} got {spread_text(rates)} each: {verdict}."
        text += f" In all, {run.total_text}." if run.way == "writes" else ""
        yield from marked(mark, text, width)
