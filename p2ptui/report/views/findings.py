"""A finding in full: evidence, then remedies from least to most invasive."""

from collections.abc import Iterator

from p2ptui.model.findings import Finding, Gain, Remedy
from p2ptui.model.formatting import rate_text
from p2ptui.report.lines import Line, Span, bulleted, line, marked, wrapped
from p2ptui.report.marks import SEVERITY_MARKS

_WHO = {"you": None, "root": "as root", "BIOS": None, "provider": "ask your provider"}
_IS_MET = {True: "met", False: "not met", None: "unknown"}


def title_lines(finding: Finding, width: int) -> list[Line]:
    return marked(SEVERITY_MARKS[finding.severity], finding.title, width, "title")


def tags(finding: Finding) -> str:
    return f"{finding.id} · {finding.severity} · {finding.confidence}"


def terms(remedy: Remedy) -> str:
    """What a remedy should gain, who must apply it, its risk and whether it lasts, where its words leave that open."""
    lasts = "lost at reboot" if remedy.survives_reboot is False and remedy.kind == "fix" else None
    catch = None if remedy.kind == "look" or remedy.risk == "none" else remedy.risk
    return "; ".join(filter(None, (_gain_text(remedy.gain) if remedy.gain else None, _WHO[remedy.who], catch, lasts)))


def _gain_text(gain: Gain) -> str:
    if gain.now_gbps is None:
        return f"should give up to {rate_text(gain.after_gbps)} GB/s"
    now, after = rate_text(gain.now_gbps), rate_text(gain.after_gbps)
    if gain.is_from_host_route:
        return f"should give P2P at {after} GB/s, against {now} through the host"
    return f"should go from {now} to {after} GB/s"


def worth_texts(remedy: Remedy) -> Iterator[str]:
    """Sentences on what a costly remedy needs, and on what others' programs gained by it."""
    if remedy.needs:
        yield "It needs " + "; ".join(f"{need.text} ({_IS_MET[need.is_met]})" for need in remedy.needs) + "."
    if remedy.published:
        sources = "; ".join(dict.fromkeys(each.source for each in remedy.published))
        yield f"Published by others: {'; '.join(each.text for each in remedy.published)}. Sources: {sources}."


def remedy_lines(remedy: Remedy, lead: Span, width: int, wrap_commands: bool = False) -> list[Line]:
    lines = wrapped(f"{remedy.action} ({terms(remedy)})" if terms(remedy) else remedy.action, width, "", lead)
    if remedy.command:
        # A printed command stays on one line, so that it can be pasted.
        lines += wrapped(remedy.command, width if wrap_commands else 1 << 20, "command", Span(" " * len(lead.text)))
    for text in worth_texts(remedy):
        lines += wrapped(text, width, "dim", Span(" " * len(lead.text)))
    return lines


def finding_lines(finding: Finding, width: int) -> list[Line]:
    evidence = bulleted(finding.evidence, width, "  · ")
    return [*title_lines(finding, width), tags_line(finding), *evidence, *numbered_remedies(finding, width)]


def tags_line(finding: Finding) -> Line:
    return line(Span(f"  {tags(finding)}", "dim"))


def numbered_remedies(finding: Finding, width: int, wrap_commands: bool = False) -> list[Line]:
    numbered = ((remedy, Span(f"  {number}. ", "accent")) for number, remedy in enumerate(finding.remedies, 1))
    return [row for remedy, lead in numbered for row in remedy_lines(remedy, lead, width, wrap_commands)]
