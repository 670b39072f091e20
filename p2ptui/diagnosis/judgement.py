"""The one judgement of a machine: its status, its headline, and the findings behind them."""

from collections.abc import Collection, Sequence

from p2ptui.diagnosis.facts.facts import Facts
from p2ptui.diagnosis.facts.not_run import UNJUDGED_SPEEDS, has_unjudged_speeds, not_run_text
from p2ptui.diagnosis.findings.symptoms import skip_text
from p2ptui.diagnosis.speed.baseline import how_it_was_met, not_compared
from p2ptui.model.base import HOST
from p2ptui.model.collectives import OWN_TOOLS, Collective
from p2ptui.model.findings import Finding
from p2ptui.model.results import Result
from p2ptui.model.snapshot import Snapshot, Status

_PROMPTS_AND_REMARKS = 0.2  # the share of a paste's lines that these usually take


def status_of(snapshot: Snapshot) -> Status:
    """The machine's status, from a snapshot that already has its findings."""
    severities = {finding.severity for finding in snapshot.findings}
    if "error" in severities or any(result.failed for result in snapshot.results):
        return "failed"
    if "warning" in severities:
        return "warning"
    if why_undone(snapshot):
        return "incomplete"
    checked = any(result.verdict == "pass" and result.tool in OWN_TOOLS for result in _outcomes(snapshot))
    return "healthy" if checked else "untested"


def fails(snapshot: Snapshot, strict: bool = False, allowed: Collection[str] = ()) -> bool:
    """Whether a command should exit with 1."""
    return snapshot.status == "failed" or (strict and bool(warning_ids(snapshot).difference(allowed)))


def warning_ids(snapshot: Snapshot) -> frozenset[str]:
    return frozenset(finding.id for finding in snapshot.findings if finding.severity == "warning")


def why_undone(snapshot: Snapshot) -> str | None:
    skips = (skip_text(result) for result in _outcomes(snapshot) if result.is_undone)
    return snapshot.undone or next(skips, None) or ("no reason was recorded" if snapshot.no_verdict else None)


def lead_finding(findings: Sequence[Finding]) -> Finding | None:
    """The finding that the headline is about: the gravest, else a doubt, else a refusal that is normal."""
    grave = (finding for finding in findings if finding.severity != "info")
    refusals = (finding for finding in findings if finding.kind.is_refusal)
    return next(grave, None) or next(filter(is_doubt, findings), None) or next(refusals, None)


def is_doubt(finding: Finding) -> bool:
    return finding.severity == "info" and finding.confidence == "suspected" and finding.kind.is_doubt


def likely_cause(symptom: Finding, findings: Sequence[Finding]) -> Finding | None:
    by_kind = {finding.kind: finding for finding in findings}
    for cause in filter(None, map(by_kind.get, symptom.kind.causes())):
        is_near = not (cause.gpus and symptom.gpus) or set(cause.gpus) & set(symptom.gpus)
        if is_near and (cause.severity != "info" or cause.kind.explains_as_info):
            return cause
    return None


def headline_of(facts: Facts, snapshot: Snapshot) -> str:
    """The answer in a sentence or two, from a snapshot that already has its findings and status."""
    return " ".join(filter(None, (_own_headline(facts, snapshot), _trouble_elsewhere(snapshot))))


def _own_headline(facts: Facts, snapshot: Snapshot) -> str:
    lead = lead_finding(snapshot.findings)
    if snapshot.status == "warning" and lead:
        return " ".join(filter(None, (f"{lead.title}.", how_it_was_met(facts), not_compared(facts))))
    if snapshot.status == "failed":
        return f"{lead.title}." if lead else "A test failed."
    if snapshot.no_verdict:
        return f"Could not check: {why_undone(snapshot)}."
    doubt = f"Not settled: {lead.title}." if lead and is_doubt(lead) else None
    if snapshot.status == "incomplete":
        sentences = [f"Not everything was tested: {why_undone(snapshot)}.", doubt]
    elif doubt:
        sentences = [doubt, "The data checks passed." if snapshot.status == "healthy" else None]
    elif snapshot.ruled_out and not (lead or facts.gpus):
        sentences = [*snapshot.ruled_out, "Nothing else is shown.", _how_little_was_read(snapshot)]
    else:
        sentences = [
            f"{lead.title}." if lead else None,
            _all_clear(facts, "else " if lead else ""),
            _how_little_was_read(snapshot),
        ]
    sentences += [lacking_tests_sentence(snapshot), how_it_was_met(facts), not_compared(facts)]
    return " ".join(filter(None, sentences))


def _how_little_was_read(snapshot: Snapshot) -> str | None:
    read, unread = snapshot.lines_read or 0, snapshot.lines_unread or 0
    if unread <= _PROMPTS_AND_REMARKS * (read + unread):
        return None
    return f"That rests on {read:,} of the text's {read + unread:,} lines: the rest was not recognised."


def lacking_tests_sentence(snapshot: Snapshot) -> str | None:
    if snapshot.status != "healthy" or not snapshot.not_run:
        return None
    text = not_run_text(snapshot.not_run)
    return f"{text[0].upper()}{text[1:]}."


def _trouble_elsewhere(snapshot: Snapshot) -> str | None:
    if not snapshot.other_machines:
        return None
    troubled = next((other for other in snapshot.other_machines if other.status in ("failed", "warning")), None)
    if troubled and snapshot.status not in ("failed", "warning"):
        return f"The text also describes another machine, where: {troubled.headline}"
    return "The text also describes another machine."


def _outcomes(snapshot: Snapshot) -> list[Result | Collective]:
    return [*snapshot.results, *snapshot.collectives]


def _all_clear(facts: Facts, other: str) -> str:
    passes = [result for result in _outcomes(facts.snapshot) if result.verdict == "pass"]
    own = [result for result in passes if result.tool in OWN_TOOLS]
    if not passes:
        return f"Nothing {other}looks wrong, but no data has been checked."
    if not own:
        return f"Nothing {other}looks wrong, and {passes[0].tool} passed, but p2ptui has checked no data."
    visible = facts.snapshot.visible_gpus
    states = [facts.outcomes.state(gpu, HOST) for gpu in visible]
    states += [facts.outcomes.state(p.a, p.b) for p in facts.pairs if p.a in visible and p.b in visible]
    scope = "" if set(states) <= {"verified", "staged"} else " in the part that was tested"
    caveat = f", but {UNJUDGED_SPEEDS}" if has_unjudged_speeds(facts) else ""
    if all(result.quick for result in own):
        return f"A quick check found nothing {other}wrong{scope}{caveat}."
    return f"Nothing {other}wrong was found{scope}{caveat}."
