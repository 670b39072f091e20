"""The report as Markdown, ready for a forum or a vendor's ticket."""

import re
from collections.abc import Iterator

from p2ptui import __version__
from p2ptui.diagnosis.analysis import Analysis
from p2ptui.model.findings import Finding, Remedy
from p2ptui.model.formatting import date_text, place_name, printable
from p2ptui.model.machine import Gpu
from p2ptui.report.compare.history import development_text
from p2ptui.report.documents.answer import answer_of
from p2ptui.report.documents.text import sections
from p2ptui.report.lines import render
from p2ptui.report.summary import badge, hardware, is_partly_tested
from p2ptui.report.views.findings import tags, terms, worth_texts

_WIDTH = 96


def escape(text: str) -> str:
    """The text, escaped so that Markdown makes no emphasis, link, mention or HTML of it."""
    text = re.sub(r"([\\`*_\[\]<>|~#&@$])", r"\\\1", printable(text))
    return re.sub(r"(?i)(:(?=//)|(?<=www)\.|^[-+=])", r"\\\1", text)


def fenced(text: str, indent: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join(indent + row for row in (f"{fence}text", *text.splitlines(), fence))


def markdown(analysis: Analysis) -> str:
    return "\n\n".join(_blocks(analysis)) + "\n"


def _blocks(analysis: Analysis) -> Iterator[str]:
    snapshot, host = analysis.snapshot, analysis.host
    yield f"# p2ptui report{f' ({badge(snapshot)})' if badge(snapshot) else ''}"
    yield from dict.fromkeys(escape(development_text(each, snapshot.taken_at)) for each in snapshot.since)
    status = "partly tested" if is_partly_tested(analysis) else snapshot.status or "untested"
    yield f"**{status.capitalize()}: {escape(snapshot.headline or '')}**"
    yield escape(f"{hardware(snapshot)}. {snapshot.coverage}.")
    answer = answer_of(analysis)
    if answer.do_now:
        yield _remedy("**Do now:** ", answer.do_now, "")
    if answer.cause:
        yield f"**{answer.why_label}:** {escape(answer.cause.title)}."
    if answer.fix:
        yield _remedy(f"**{answer.fix_label}:** ", answer.fix, "")
    for title, body in sorted(sections(analysis, _WIDTH), key=lambda section: section[0] == "Notes"):
        if body:
            yield f"## {title}\n\n{fenced(render(body))}"
    if snapshot.findings:
        yield "## Findings"
        for finding in snapshot.findings:
            yield from _finding(finding)
    if cards := [row for gpu in snapshot.gpus if (row := _identity(gpu))]:
        yield "## GPUs\n\n" + "\n".join(cards)
    versions = {
        "Date": snapshot.taken_at and date_text(snapshot.taken_at),
        "p2ptui": snapshot.version or __version__,
        "Driver": host.driver_version,
        "CUDA": host.cuda_version,
        "System": " ".join(filter(None, (host.os, host.kernel))),
        "CPU": host.cpu_model,
    }
    yield "## Versions\n\n" + "\n".join(
        f"- {name}: {escape(str(value or 'unknown'))}" for name, value in versions.items()
    )


def _finding(finding: Finding) -> Iterator[str]:
    yield f"### {escape(finding.title)}\n\n{escape(tags(finding))}"
    yield "\n".join(f"- {escape(evidence)}" for evidence in finding.evidence)
    for number, remedy in enumerate(finding.remedies, 1):
        yield _remedy(f"{number}. ", remedy, "   ")


def _remedy(lead: str, remedy: Remedy, indent: str) -> str:
    command = f"\n\n{fenced(printable(remedy.command), indent)}" if remedy.command else ""
    aside = f" ({escape(terms(remedy))})" if terms(remedy) else ""
    worth = "".join(f"\n\n{indent}{escape(text)}" for text in worth_texts(remedy))
    return f"{lead}{escape(remedy.action)}{aside}{command}{worth}"


def _identity(gpu: Gpu) -> str | None:
    """The row that identifies a card to its vendor. None if it has no UUID or serial, as after redaction."""
    if not (gpu.uuid or gpu.serial):
        return None
    fields = {
        "place": place_name(gpu),
        "address": gpu.bus_id,
        "UUID": gpu.uuid,
        "serial": gpu.serial,
        "VBIOS": gpu.vbios,
    }
    return f"- GPU{gpu.index}: " + escape(", ".join(f"{name} {value or 'unknown'}" for name, value in fields.items()))
