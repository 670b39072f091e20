"""A machine in a line or two."""

from collections import Counter
from collections.abc import Sequence

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.facts.cards import short_name
from p2ptui.diagnosis.facts.not_run import lacks_a_full_test
from p2ptui.diagnosis.judgement import lead_finding
from p2ptui.model.formatting import counted, rate_text
from p2ptui.model.history import Interruption
from p2ptui.model.snapshot import Snapshot
from p2ptui.report.lines import Line, Span, line
from p2ptui.report.marks import STATE_MARKS, STATUS_MARKS

_BADGES = {"live": "", "saved": "SAVED", "simulated": "SIMULATED"}


def badge(snapshot: Snapshot) -> str:
    return _BADGES[snapshot.source]


def badged(snapshot: Snapshot, text: str) -> str:
    """The text, after SAVED or SIMULATED where the snapshot is not live."""
    return f"{badge(snapshot)} {text}" if badge(snapshot) else text


def hardware(snapshot: Snapshot) -> str:
    host = snapshot.host
    models = Counter(map(short_name, snapshot.gpus))
    parts = [
        host.name,
        " + ".join(f"{count} × {name}" for name, count in models.items()) or "no GPU named",
        host.sockets and counted(host.sockets, "socket"),
        host.driver_version and f"driver {host.driver_version}",
    ]
    return " · ".join(str(part) for part in parts if part)


def tally(snapshot: Snapshot) -> Line:
    counts = Counter(finding.severity for finding in snapshot.findings)
    if not (counts["error"] or counts["warning"]):
        return line(Span("no warnings", "dim"))
    errors = Span(f"✗ {counted(counts['error'], 'error')}" if counts["error"] else "", "bad")
    warnings = Span(f"! {counted(counts['warning'], 'warning')}" if counts["warning"] else "", "warn")
    return line(errors, "  " if errors.text and warnings.text else "", warnings)


def status_span(snapshot: Snapshot) -> Span:
    status = snapshot.status or "untested"
    mark = STATUS_MARKS[status]
    return Span(f"{mark.text} {status.upper()}  ", mark.role)


def verdict_so_far(analysis: Analysis) -> tuple[Span, str]:
    """The status and the headline where the user chooses the tests. There, HEALTHY waits until every link is tested."""
    snapshot = analysis.snapshot
    if snapshot.status != "healthy" or analysis.is_fully_tested:
        return status_span(snapshot), snapshot.headline or ""
    has_more_to_say = lead_finding(snapshot.findings) or snapshot.baseline
    text = snapshot.headline if has_more_to_say else f"No fault so far: {snapshot.coverage}."
    return Span(f"{STATE_MARKS['partial'].text} PARTLY TESTED  ", "accent"), text or ""


def is_partly_tested(analysis: Analysis) -> bool:
    """Whether a document for others must not say healthy: it found no fault, but a link has had less than a check."""
    return analysis.snapshot.status == "healthy" and lacks_a_full_test(analysis, accepts_quick=True)


def spread_text(rates_gbps: Sequence[float]) -> str:
    """The lowest and the highest rate, or just one if they read alike."""
    low, high = rate_text(min(rates_gbps)), rate_text(max(rates_gbps))
    return f"{low} GB/s" if low == high else f"{low} to {high} GB/s"


def interruption_text(interruption: Interruption) -> str:
    text = f"The last run ended while testing {interruption.step}"
    if not interruption.rebooted:
        return f"{text}."
    earlier = Counter(result.verdict for result in interruption.earlier_results)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in earlier.items())
    kept = f" Its earlier results ({counts}) are kept in the JSON, but no longer count." if earlier else ""
    return f"{text}, and the host has rebooted since: that step may have taken it down.{kept}"


def parting_lines(snapshot: Snapshot, verdict: tuple[Span, str] | None = None) -> list[Line]:
    """What stays in the scrollback after the interface or a watch ends."""
    status, headline = verdict or (status_span(snapshot), snapshot.headline or "")
    lines = [line(f"p2ptui: {badged(snapshot, hardware(snapshot))}"), line(status, headline)]
    return [*lines, line(snapshot.coverage)] if snapshot.coverage and snapshot.coverage not in headline else lines
