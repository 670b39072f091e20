"""A short plain text for a provider or a vendor: what is wrong, on which GPU, and how they can see it themselves."""

from collections.abc import Iterator, Sequence

from p2ptui import __version__
from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.developments import problems_of
from p2ptui.diagnosis.findings.stated import stated_causes
from p2ptui.diagnosis.findings.suspects import cleared_suspects
from p2ptui.diagnosis.judgement import lacking_tests_sentence
from p2ptui.diagnosis.remedies.places import culprits
from p2ptui.model import catalogue
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.findings import Finding
from p2ptui.model.formatting import date_text, gpu_names, place_name, rate_text
from p2ptui.model.machine import Gpu
from p2ptui.model.snapshot import Status
from p2ptui.report.compare.history import development_text
from p2ptui.report.documents.answer import answer_of
from p2ptui.report.documents.confirmations import OF_THE_USER, confirmation
from p2ptui.report.lines import Line, Span, clipped, line, render, wrapped
from p2ptui.report.summary import badge, hardware, is_partly_tested, spread_text

MOST_LINES = 30
_WIDTH = 110
_LABEL_COLUMNS = 11
_MOST_CARDS = 4
_VERDICTS: dict[Status, str] = {
    "failed": "FAILED: do not rely on this host as it is",
    "warning": "WARNING: this host has a problem",
    "incomplete": "INCOMPLETE: no verdict, since not everything was tested",
    "untested": "UNTESTED: no verdict, since p2ptui has checked no data",
    "healthy": "HEALTHY: no fault was found",
}
_NOT_THE_HOST = "NOTHING FOR THE PROVIDER: the trouble lies with the job's software, and is no fault of the hardware"


def ticket(analysis: Analysis) -> str:
    """The ticket, in ASCII. Each part has a limit of its own, and together those come to `MOST_LINES`."""
    snapshot = analysis.snapshot
    problems = list(problems_of(snapshot.findings).values())
    when = date_text(snapshot.taken_at) if snapshot.taken_at else "date unknown"
    theirs = [found for found in problems if not _is_the_jobs(analysis, found)]
    verdict = _NOT_THE_HOST if problems and not theirs else _VERDICTS[snapshot.status or "untested"]
    if is_partly_tested(analysis):
        verdict = "PARTLY TESTED: no verdict, since some links have not had a whole check"
    doubts = [development_text(each, snapshot.taken_at) for each in snapshot.since if each.leaves_a_doubt]
    if doubts and snapshot.status == "healthy":
        verdict = "NOT SETTLED: this check found no fault, but an earlier one leaves a doubt"
    lines = [
        line(" ".join(filter(None, (badge(snapshot), verdict)))),
        *_part("Host", [f"{hardware(snapshot)}; {when}; p2ptui {snapshot.version or __version__}"], 1),
    ]
    if theirs:
        lines += _of_problems(analysis, theirs) + _part("Earlier", doubts, 1)
    else:
        result = snapshot.headline or ""
        if lacking := lacking_tests_sentence(snapshot):  # the line "Tested" says that
            result = result.replace(f" {lacking}", "")
        lines += [*_part("Result", [result], 1), *_part("Earlier", doubts, 6)]
        lines += _part("Measured", _all_rates(analysis), 1)
    lines += _part("Tested", [snapshot.coverage or "nothing"], 2 if problems else 1)
    return render(lines).replace(" · ", ", ").replace(" × ", " x ").replace("→", "->").replace("↔", "<->")


def _is_the_jobs(analysis: Analysis, found: Finding) -> bool:
    """Whether only the user can mend it: it is their software's, or their program needs P2P that the cards lack."""
    lacks_p2p = any(each.kind is catalogue.GEFORCE_NO_P2P for each in analysis.snapshot.findings)
    causes = [row for row in stated_causes(analysis) if row.finding == found.id]
    if causes and all(row.is_the_jobs_mistake for row in causes):
        return True
    return found.kind in OF_THE_USER or (found.kind is catalogue.P2P_UNAVAILABLE and lacks_p2p)


def _of_problems(analysis: Analysis, problems: Sequence[Finding]) -> list[Line]:
    answer, lead = answer_of(analysis), problems[0]
    cause = answer.cause if lead == answer.lead else None
    since = (development_text(each, analysis.snapshot.taken_at) for each in analysis.snapshot.since if each.blames)
    gpus = dict.fromkeys(gpu for found in problems for gpu in culprits(analysis, found))
    # A fix that is a command takes more words than there is room for.
    remedies = (*(cause.remedies if cause else ()), *lead.remedies)
    fixes = (f"{each.action}." for each in remedies if each.kind == "fix" and not each.command)
    return [
        *_part("Problem", [_title(lead), *lead.evidence[:1]], 4),
        *_part(answer.why_label, [f"{cause.title}."] if cause else [], 1),
        *_part("Also", [_title(found) for found in problems if found not in (lead, cause)], 2),
        *_part("Cards", _cards(analysis, list(gpus)), _MOST_CARDS + 1, wraps=False),
        *_part("Measured", _against_expected(lead), 1),
        *_part("Ruled out", [" ".join([*since, *_ruled_out(analysis, lead)])], 4),
        *_part("To confirm", [*confirmation(analysis, lead), *_own_retest(lead)], 5, wraps=False),
        *_part("Remedy", [next(fixes, "")], 3),
    ]


def _part(label: str, texts: Sequence[str], most_lines: int, wraps: bool = True) -> list[Line]:
    """Labelled paragraphs, cut to a number of lines. A part of one line is never wrapped, and nor is a command."""
    width = _WIDTH if wraps and most_lines > 1 else 4 * _WIDTH
    leads = (Span(("" if number else f"{label}:").ljust(_LABEL_COLUMNS + 1)) for number in range(len(texts)))
    lines = [row for lead, text in zip(leads, texts, strict=True) if text for row in wrapped(text, width, "", lead)]
    if len(lines) <= most_lines:
        return lines
    *kept, (lead, text) = lines[:most_lines]
    return [*kept, (lead, Span(f"{clipped(text.text, width)} [...]"))]


def _title(found: Finding) -> str:
    return f"{found.title}{' (suspected)' * (found.confidence == 'suspected')}."


def _cards(analysis: Analysis, gpus: Sequence[int]) -> list[str]:
    rows = [_identity(analysis.gpus[gpu]) for gpu in gpus[:_MOST_CARDS]]
    return [*rows, f"and {gpu_names(gpus[_MOST_CARDS:])}"] if len(gpus) > _MOST_CARDS else rows


def _identity(card: Gpu) -> str:
    fields = {"serial": card.serial, "UUID": card.uuid, "PCI": card.bus_id}
    known = (f"{name} {value or 'unknown'}" for name, value in fields.items())
    return f"GPU{card.index}: {', '.join((place_name(card) or 'slot unknown', *known))}"


def _against_expected(found: Finding) -> list[str]:
    gain = next((remedy.gain for remedy in found.remedies if remedy.gain), None)
    if found.severity == "error" or not (gain and gain.now_gbps):
        return []
    how = "" if gain.is_measured else ", going by the link and not measured"
    return [f"{rate_text(gain.now_gbps)} GB/s{how}, where {rate_text(gain.after_gbps)} GB/s is expected."]


def _all_rates(analysis: Analysis) -> list[str]:
    paths: dict[str, list[tuple[Endpoint, Endpoint]]] = {
        "between GPUs": [(pair.a, pair.b) for pair in analysis.pairs],
        "to the host": [(gpu, HOST) for gpu in analysis.gpus],
    }
    figures = {name: [analysis.outcomes.shown_figure(*ends) for ends in cells] for name, cells in paths.items()}
    rates = {name: [each.gbps for each in found if each and each.gbps] for name, found in figures.items()}
    return [", ".join(f"{spread_text(gbps)} {name}" for name, gbps in rates.items() if gbps)]


def _ruled_out(analysis: Analysis, found: Finding) -> Iterator[str]:
    """Sentences on what the evidence clears. What was not tested or cannot be read is left out."""
    gpus, state = culprits(analysis, found), analysis.outcomes.state
    cards = [analysis.gpus[gpu] for gpu in gpus]
    if found.kind in (catalogue.LINK_NARROW, catalogue.LINK_SLOW) and set(found.bus_ids) & analysis.loads.keys():
        yield "It is not power saving: the link was read under load."
    sees_all_programs = not (analysis.host.container or analysis.host.allocation)
    if cards and sees_all_programs and all(card.processes == () for card in cards):
        yield f"No other program was using {gpu_names(gpus)}."
    if (
        found.pairs
        and found.severity == "error"
        and all(state(gpu, gpu) == state(gpu, HOST) == "verified" for gpu in gpus)
    ):
        yield f"Copies within {gpu_names(gpus)}, and to the host, arrive intact."
    if gpus and (sound := _sound_gpus(analysis)):
        yield f"The same tests found no fault of {gpu_names(sound)}."
    yield from () if analysis.is_guest else cleared_suspects(analysis)  # a guest's PCIe tree is made up


def _sound_gpus(analysis: Analysis) -> list[int]:
    troubled = {gpu for each in problems_of(analysis.snapshot.findings).values() for gpu in culprits(analysis, each)}
    return [gpu for gpu in analysis.gpus if gpu not in troubled and analysis.outcomes.state(gpu, HOST) == "verified"]


def _own_retest(found: Finding) -> list[str]:
    return [f"Or with p2ptui: {found.retest or 'p2ptui check'}"]
