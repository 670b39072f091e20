"""Everything known of one pair or host link, verdict first."""

import time
from collections.abc import Collection, Iterable, Iterator

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.facts.outcomes import FAILED_STATES
from p2ptui.diagnosis.speed import typical
from p2ptui.diagnosis.speed.pace import pace
from p2ptui.diagnosis.verdicts import lead_figure, verdict
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.findings import Finding, Remedy
from p2ptui.model.formatting import age_text, counted, direction, endpoint_name, rate_text, size_text
from p2ptui.model.machine import STATUS_WORDS, Pair, PathClass
from p2ptui.model.results import OWN_TOOL, Result
from p2ptui.model.routes import HOST_PROGRAM_ROUTES, PLAIN_COPY, PROGRAM_ROUTES
from p2ptui.report.documents.collectives import nccl_lines
from p2ptui.report.lines import Line, Span, line, marked, wrapped
from p2ptui.report.marks import SEVERITY_MARKS, outcome_mark
from p2ptui.report.plots import share_bar, sweep_plot
from p2ptui.report.views.routes_table import failure_lines, result_span, table_lines
from p2ptui.topology.nccl import uses_p2p

Field = tuple[str, str]  # a label and its text
PATH_WORDS: dict[PathClass, str] = {
    "PIX": "one PCIe switch",
    "PXB": "several PCIe switches",
    "PHB": "one root complex",
    "NODE": "two root complexes of one NUMA node",
    "SYS": "not known to share a NUMA node",
}
_LABEL_COLUMNS = 11
_NARROWEST_METER, _WIDEST_METER = 6, 24
_ANSWERS = {True: "yes", False: "no", None: "unknown"}


def title(a: Endpoint, b: Endpoint) -> str:
    return endpoint_name(a) if a == b else f"{endpoint_name(a)} ↔ {endpoint_name(b)}"


def detail(
    analysis: Analysis, a: Endpoint, b: Endpoint, width: int, access: Collection[tuple[int, int]] = ()
) -> list[Line]:
    results = analysis.outcomes.between(a, b)
    lines = [
        *_answer(analysis, a, b, width),
        *failure_lines(results, width),
        *field_lines(_pair_fields(analysis, a, b, access), width),
    ]
    for block in (
        table_lines(analysis, results, a, b, width),
        _by_size(analysis, a, b),
        _nccl_runs(analysis, a, b, width),
    ):
        lines += [(), *block] if block else []
    return lines


def _answer(analysis: Analysis, a: Endpoint, b: Endpoint, width: int) -> Iterator[Line]:
    yield from marked(outcome_mark(analysis, a, b), verdict(analysis, a, b), width, "title")
    if a != b and (figure := lead_figure(analysis, a, b)):
        yield from speed_meter(analysis, figure, width, "Via host" if figure.direct is False else "Speed")
    for found in _causes(analysis, a, b)[:2]:
        yield from marked(SEVERITY_MARKS[found.severity], found.title, width)
    if remedy := _first_remedy(analysis, a, b):
        action = f"{remedy.action}: {remedy.command}" if remedy.command else remedy.action
        yield from wrapped(f"{action} (f for more)", width, "", _label("Do now"))


def _by_size(analysis: Analysis, a: Endpoint, b: Endpoint) -> list[Line]:
    from_a_first = sorted(analysis.outcomes.between(a, b), key=lambda result: result.src != a)
    swept = next((result for result in from_a_first if result.sweep and not result.failed), None)
    if swept is None:
        return []
    design = analysis.design(a, b, bool(swept.direct))
    caption = line(Span(f"{direction(swept.src, swept.dst)} by copy size", "dim"))
    return [caption, *sweep_plot(swept.sweep, design.high_gbps if design else 0.0)]


def _nccl_runs(analysis: Analysis, a: Endpoint, b: Endpoint, width: int) -> list[Line]:
    return nccl_lines(analysis, width, (min(a, b), max(a, b))) if isinstance(a, int) and isinstance(b, int) else []


def field_lines(fields: Iterable[tuple[str, str]], width: int) -> list[Line]:
    return [row for label, text in fields for row in wrapped(text, width, "", _label(label))]


def _label(text: str) -> Span:
    return Span(f"{text} ".ljust(_LABEL_COLUMNS), "dim")


def speed_meter(analysis: Analysis, figure: Result, width: int, label: str) -> list[Line]:
    """A figure beside its one yardstick: what like hosts measure, or else what the path was built for."""
    if not figure.gbps:
        return []
    design = analysis.design(figure.src, figure.dst, figure.direct is not False)
    yardsticks = [f"built for {design}"] if design and not typical.of_transfer(analysis, figure) else []
    yardsticks += [typical.in_words(analysis, figure)] if typical.measure_of(figure) else []
    text = "; ".join((f"{rate_text(figure.gbps)} GB/s", *yardsticks))
    room = min(width - _LABEL_COLUMNS - len(text) - 1, _WIDEST_METER)
    if design is None or room < _NARROWEST_METER:
        return field_lines([(label, text)], width)
    has_failed = analysis.outcomes.state(*figure.cell) in FAILED_STATES  # then no speed is good news
    role = "dim" if has_failed else "warn" if pace(analysis, figure) == "slow" else "good"
    bar = share_bar(figure.gbps / design.nominal_gbps, room, role)
    return [(*line(_label(label)), *bar, *line(f" {text}"))]


def _findings_on(analysis: Analysis, a: Endpoint, b: Endpoint) -> list[Finding]:
    gpus = tuple(sorted({end for end in (a, b) if isinstance(end, int)}))
    return [f for f in analysis.snapshot.findings if (gpus in f.pairs if f.pairs else set(gpus).intersection(f.gpus))]


def _causes(analysis: Analysis, a: Endpoint, b: Endpoint) -> list[Finding]:
    """The findings that add to the verdict, which already states the symptom."""
    return [
        found
        for found in _findings_on(analysis, a, b)
        if found.kind.beside_a_verdict == "always"
        or (found.kind.beside_a_verdict == "as a warning" and found.severity == "warning")
    ]


def _first_remedy(analysis: Analysis, a: Endpoint, b: Endpoint) -> Remedy | None:
    return next((f.remedies[0] for f in _findings_on(analysis, a, b) if f.severity == "error" and f.remedies), None)


def _pair_fields(analysis: Analysis, a: Endpoint, b: Endpoint, access: Collection[tuple[int, int]]) -> Iterator[Field]:
    results = analysis.outcomes.between(a, b)
    if a == b:
        yield "Card", analysis.gpus[int(a)].name or "unknown model"
    elif HOST in (a, b):
        yield from _expectations(analysis, a, b, direct=True)
    else:
        pair = analysis.pair(int(a), int(b))
        yield from _standing(analysis, pair, access)
        yield from _expectations(analysis, a, b, direct=pair.permitted is not False)
    yield from _copy_with_and_without_access(analysis, a, results)
    if latencies := _latencies(sorted(results, key=lambda result: (not result.direct, result.src != a))):
        yield "Latency", latencies
    yield from _checked(results)
    yield from _notes(results)


def _standing(analysis: Analysis, pair: Pair, access: Collection[tuple[int, int]]) -> Iterator[Field]:
    yield "Wired", _wired(analysis, pair)
    yield "Permitted", _permitted(pair)
    if on := [direction(*ends) for ends in ((pair.a, pair.b), (pair.b, pair.a)) if ends in access]:
        yield "Access", f"ON for {' and '.join(on)}, in p2ptui's own process only"
    yield "NCCL", _nccl_use(analysis, pair)


def _expectations(analysis: Analysis, a: Endpoint, b: Endpoint, direct: bool) -> Iterator[Field]:
    """What limits the path. Its figures are given only until one has been measured, with which they would compete."""
    expected, design = analysis.expect(a, b, direct), analysis.design(a, b, direct)
    figure = lead_figure(analysis, a, b)
    if expected is None:
        yield "Expected", "unknown: no link speeds are known"
    elif figure and figure.gbps:
        yield "Limited by", expected.limit
    else:
        yield "Expected", f"{expected}{'' if direct else ' through the host'}, limited by {expected.limit}"
        if design and design.high_gbps > expected.high_gbps:
            yield "Built for", f"{design}, with every link as both its ends were built"
    if direct and (results := analysis.outcomes.between(a, b)):
        yield "Programs", _program_routes(results, on_host_link=HOST in (a, b))


def _copy_with_and_without_access(analysis: Analysis, src: Endpoint, results: list[Result]) -> Iterator[Field]:
    lone_copies = (each for each in results if (each.src, each.route, each.mode) == (src, PLAIN_COPY, "alone"))
    by_access = {copy.direct: _copy_text(analysis, copy) for copy in lone_copies if copy.checked_bytes}
    if False in by_access:
        yield "Copy", f"access off: {by_access[False]} │ on: {by_access.get(True, 'not run')}"


def _checked(results: list[Result]) -> Iterator[Field]:
    own = [result for result in results if result.tool == OWN_TOOL and result.checked_bytes]
    if own:
        oldest_at = min(result.finished_at or 0 for result in own)
        age = f", {age_text(time.time() - oldest_at)}" if oldest_at else ""
        yield "Checked", size_text(sum(result.checked_bytes or 0 for result in own)) + age


def _notes(results: list[Result]) -> Iterator[Field]:
    if any(result.numa_local is False for result in results):
        yield "Note", "pinned buffers could not be put on the GPU's own NUMA node"
    remarkable = (each for each in results if each.is_undone or (each.verdict == "pass" and each.mode == "alone"))
    for reason in dict.fromkeys(result.reason for result in remarkable if result.reason):
        yield "Note", reason


def _nccl_use(analysis: Analysis, pair: Pair) -> str:
    if pair.nccl_transport:
        return f"used {pair.nccl_transport} here, by its log"
    if pair.nccl_p2p and not uses_p2p(pair, analysis.host, communicator_gpus=len(analysis.snapshot.visible_gpus)):
        return "uses P2P here in a job of two GPUs, and not in a larger one"
    return {True: "uses P2P here", False: "copies through the host", None: "unknown"}[pair.nccl_p2p]


def _program_routes(results: list[Result], on_host_link: bool) -> str:
    """How the routes that programs use have fared. A pair can be verified before any of them has run."""
    groups: dict[str, list[str]] = {}
    for route in HOST_PROGRAM_ROUTES if on_host_link else PROGRAM_ROUTES:
        own = [result for result in results if result.route == route]
        if any(result.failed for result in own):
            outcome = "failed"
        elif passed_from := {result.src for result in own if result.verdict == "pass"}:
            outcome = "passed" if len(passed_from) == 2 else "passed one way"
        else:
            outcome = "not offered" if any(result.is_ruled_out for result in own) else "not run"
        groups.setdefault(outcome, []).append(route)
    return "; ".join(f"{', '.join(routes)} {outcome}" for outcome, routes in groups.items())


def _latencies(results: list[Result]) -> str:
    timed = next((r for r in results if r.copy_latency_us), None)
    copy = f"{timed.copy_latency_us:.1f} us a small {'staged ' * (timed.direct is False)}copy" if timed else None
    load = next((f"{r.load_latency_ns:.0f} ns a remote load" for r in results if r.load_latency_ns), None)
    trip = next((f"{r.round_trip_us:.1f} us a hand-off's round trip" for r in results if r.round_trip_us), None)
    return ", ".join(filter(None, (copy, load, trip)))


def _copy_text(analysis: Analysis, result: Result) -> str:
    text = result_span(analysis, result).text
    return f"{text} GB/s" if result.verdict == "pass" else text


def _wired(analysis: Analysis, pair: Pair) -> str:
    text = f"{pair.path}, {PATH_WORDS[pair.path]}" if pair.path else "PCIe path unknown"
    if analysis.tree.crosses_sockets(pair.a, pair.b):
        text = f"{pair.path or 'PCIe'}, across CPU sockets"
    if pair.nvlinks:
        return f"{counted(pair.nvlinks, 'NVLink')}; {text}"
    return analysis.why_sys(pair) or text


def _permitted(pair: Pair) -> str:
    kinds: dict[str, list[str]] = {}
    for kind, status in (("reads", pair.read), ("writes", pair.write), ("atomics", pair.atomics)):
        words = "unknown" if status is None else STATUS_WORDS[status] + ("" if status == "OK" else f" ({status})")
        kinds.setdefault(words, []).append(kind)
    cuda = "CUDA not asked" if pair.cuda is None else f"CUDA says {_ANSWERS[pair.cuda]}"
    return "; ".join([*(f"{', '.join(names)} {words}" for words, names in kinds.items()), cuda])
