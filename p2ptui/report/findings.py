"""A finding in full: evidence, then remedies from least to most invasive."""

from p2ptui.model.findings import Finding, Remedy
from p2ptui.report.lines import Line, Span, line, wrapped
from p2ptui.report.marks import SEVERITY_MARKS

_LASTING = {True: "survives a reboot", False: "does not survive a reboot", None: None}


def headline(finding: Finding, width: int) -> list[Line]:
    mark = SEVERITY_MARKS[finding.severity]
    return wrapped(finding.title, width, "title", Span(f"{mark.text} ", mark.role))


def tags(finding: Finding) -> str:
    return f"{finding.id} · {finding.severity} · {finding.confidence}"


def terms(remedy: Remedy) -> str:
    return "; ".join(filter(None, (f"who: {remedy.who}", f"risk: {remedy.risk}", _LASTING[remedy.survives_reboot])))


def finding_lines(finding: Finding, width: int, wrap_commands: bool = False) -> list[Line]:
    lines = [*headline(finding, width), line(Span(f"  {tags(finding)}", "dim"))]
    for evidence in finding.evidence:
        lines += wrapped(evidence, width, "", Span("  · ", "dim"))
    indent = Span("     ")
    for number, remedy in enumerate(finding.remedies, 1):
        lines += wrapped(remedy.action, width, "", Span(f"  {number}. ", "accent"))
        if remedy.command:
            # A printed command stays on one line, so that it can be pasted.
            lines += wrapped(remedy.command, width if wrap_commands else 1 << 20, "command", indent)
        lines += wrapped(terms(remedy), width, "dim", indent)
    return lines
