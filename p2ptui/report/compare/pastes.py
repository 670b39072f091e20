"""What a paste says beyond its latest state: what changed, and what other machines it describes."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from p2ptui.diagnosis.analysis import Analysis, analyse
from p2ptui.diagnosis.findings.suspects import request_for_more
from p2ptui.diagnosis.judgement import lead_finding
from p2ptui.model.formatting import listed
from p2ptui.model.snapshot import OtherMachine, Snapshot
from p2ptui.report.compare.diff import Change, compare
from p2ptui.report.lines import Line, Span, bulleted
from p2ptui.report.summary import hardware
from p2ptui.report.views.findings import remedy_lines

_MOST_CHANGES = 12
_VERDICT_WORDS = {"partial": "passed", "passed a lesser test": "passed", "unchecked": "timed only"}


def with_context(latest: Snapshot, before: Snapshot | None, others: Sequence[Snapshot]) -> Snapshot:
    if before is None and not others:
        return latest
    changes = list(_sentences(compare(analyse(before), analyse(latest)).changes)) if before else []
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES - 1 :] = [f"And {len(changes) - _MOST_CHANGES + 1} more."]
    return replace(latest, changes=tuple(changes), other_machines=tuple(map(_in_brief, others)))


def _in_brief(other: Snapshot) -> OtherMachine:
    judged = analyse(other).snapshot
    return OtherMachine(hardware(replace(judged, host=replace(judged.host, name=None))), judged.status, judged.headline)


def _sentences(changes: Sequence[Change]) -> Iterator[str]:
    """The changes in words, with like ones joined. Values unknown on one side and new findings are left out."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for change in changes:
        if change.before and change.after and change.section != "Findings":
            alike.setdefault((change.section, change.before, change.after), []).append(change.subject)
    for (section, before, after), subjects in alike.items():
        if section == "Verdicts":
            if {before, after} <= {"untested", "refused", "unchecked"}:
                continue  # the permission says it
            before, after = (_VERDICT_WORDS.get(word, word) for word in (before, after))
        yield f"{listed(subjects, 3)}: {before} → {after}"
    yield from (f"No longer seen: {each.subject}" for each in changes if each.section == "Findings" and not each.after)


def paste_sections(analysis: Analysis, width: int) -> list[tuple[str, list[Line]]]:
    snapshot = analysis.snapshot
    others = [f"{other.hardware}: {other.headline}" for other in snapshot.other_machines]
    is_in_headline = all(text in (snapshot.headline or "") for text in snapshot.ruled_out)
    parts = {
        "What changed": snapshot.changes,
        "Ruled out": () if is_in_headline else snapshot.ruled_out,
        "Other machines in the text": others,
    }
    return [(title, bulleted(texts, width)) for title, texts in parts.items()]


def ask_lines(analysis: Analysis, width: int) -> list[Line]:
    """The request for more output. A report with no lead finding gets none here, since its answer already asks."""
    request = request_for_more(analysis) if lead_finding(analysis.snapshot.findings) else None
    return remedy_lines(request, Span("→ ", "accent"), width) if request else []
