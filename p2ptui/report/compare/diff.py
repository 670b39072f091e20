"""What changed between two snapshots."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.developments import beyond_problems, developments, was_an_event
from p2ptui.diagnosis.findings.retests import Retest
from p2ptui.diagnosis.moves import new_indices
from p2ptui.diagnosis.speed.bus_bandwidth import have_same_pace
from p2ptui.diagnosis.speed.margins import figure_pairs, rate_change, slowdowns
from p2ptui.model.base import HOST, Record
from p2ptui.model.collectives import SETTING_WORDS, Collective, runner_name
from p2ptui.model.formatting import counted, date_text, endpoint_name, gpu_names, listed, rate_text, size_text
from p2ptui.model.history import Development
from p2ptui.model.migration import comparable
from p2ptui.model.results import Result
from p2ptui.model.routes import PLAIN_COPY
from p2ptui.model.snapshot import Status
from p2ptui.model.standing import renumbered
from p2ptui.report.compare.history import development_lines
from p2ptui.report.compare.traits import Traits, own_names, traits_of
from p2ptui.report.lines import Line, Span, bulleted, line, section_title, wrapped

_SECTIONS = ("Bandwidth", "Verdicts", "NCCL", "Findings", "Links", "Permissions", "Paths", "Settings")
_MOST_ROWS, _MOST_RATES = 24, 6


class Change(Record, frozen=True):
    section: str
    subject: str
    before: str | None
    after: str | None


class Comparison(Record, frozen=True):
    summary: str
    sources: tuple[str, str]
    notes: tuple[str, ...]
    changes: tuple[Change, ...]
    dates: tuple[float | None, float | None]
    statuses: tuple[Status | None, Status | None]
    headlines: tuple[str | None, str | None]
    developments: tuple[Development, ...]


def compare(before: Analysis, after: Analysis) -> Comparison:
    new_index = new_indices(before, after)
    retest = Retest(before, after, new_index)
    old_names = {gpu: _name_in_diff(gpu, new_index) for gpu in before.gpus}
    old, new = _traits(before, old_names), _traits(after, own_names(after))
    problems = {finding.id for finding in after.snapshot.findings if finding.severity != "info"}
    vanished = [f for f in before.snapshot.findings if f.severity != "info" and f.id not in problems]
    unproven = {finding.id for finding in vanished if not retest.could_show(finding)}
    new |= {("Findings", id): "not retested, or no longer readable" for id in unproven}
    cells = [*map(_cell_name, retest.standing_failures)]
    cells += [" ↔ ".join(map(endpoint_name, run.gpus)) for run in retest.standing_runs]
    for key in (("Verdicts", cell) for cell in cells):
        if new.get(key) in ("verified", "staged", "partial"):
            new[key] = "passed a lesser test"
    _mark_idle_links(before, after, new_index, old, new)
    changes = [Change(*key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]
    then, now = (comparable(analysis.snapshot.results) for analysis in (before, after))
    figures = figure_pairs(renumbered(then, new_index), now)
    changes += _bandwidth_changes(figures)
    changes += _nccl_changes(before, after, new_index)
    changes.sort(key=lambda change: _SECTIONS.index(change.section))
    settled = _settled(before, after)
    summary = " ".join(filter(None, (_slowdowns(figures), _problems(before, after, unproven, settled))))
    snapshots = before.snapshot, after.snapshot
    return Comparison(
        (summary or "No new problems, and none fixed.") if changes else "Nothing changed.",
        (snapshots[0].source, snapshots[1].source),
        tuple(_notes(retest, bool(figures))),
        tuple(changes),
        (snapshots[0].taken_at, snapshots[1].taken_at),
        (snapshots[0].status, snapshots[1].status),
        (snapshots[0].headline, snapshots[1].headline),
        settled,
    )


def _settled(before: Analysis, after: Analysis) -> tuple[Development, ...]:
    """What is fixed, faster or missing, or was shown to be a card's or a slot's. The summary tells of the rest."""
    settled = [each for each in developments(before, after) if each.is_settled or each.blames]
    return (*settled, *beyond_problems(before, after, settled))


def _mark_idle_links(before: Analysis, after: Analysis, new_index: dict[int, int], old: Traits, new: Traits) -> None:
    """Qualify a link's change if it was seen under load before and not after: an idle link hides its faults."""
    for was, now in new_index.items():
        key = "Links", f"GPU{now} link"
        lost_its_load = before.gpus[was].bus_id in before.loads and after.gpus[now].bus_id not in after.loads
        if lost_its_load and new.get(key) and new[key] != old.get(key):
            new[key] = f"{new[key]} at idle, and not seen under load"


def _name_in_diff(gpu: int, new_index: dict[int, int]) -> str:
    """What to call a GPU of the earlier snapshot. One that has gone is "former" if another now has its number."""
    if gpu in new_index:
        return f"GPU{new_index[gpu]}"
    return f"former GPU{gpu}" if gpu in new_index.values() else f"GPU{gpu}"


def _cell_name(result: Result) -> str:
    ends = [*map(endpoint_name, result.gpus), *([HOST] if HOST in (result.src, result.dst) else [])]
    return " ↔ ".join(ends)


def _notes(retest: Retest, compared_figures: bool) -> Iterator[str]:
    before, after = retest.before.snapshot, retest.after.snapshot
    if before.host.name and after.host.name and before.host.name != after.host.name:
        yield f"These are of different hosts: {before.host.name} and {after.host.name}."
    if before.taken_at and after.taken_at and after.taken_at < before.taken_at:
        yield "The second is the older of the two."
    failing = {result.gpus for result in after.results if result.failed}
    if untried := [_cell_name(failure) for failure in retest.standing_failures if failure.gpus not in failing]:
        yield f"Failed before, and not tested as hard since: {listed(list(dict.fromkeys(untried)))}."
    if any(result.gbps for result in before.results) and not compared_figures:
        yield "Bandwidth was not compared: the two have no figures of the same size and depth."


def _traits(analysis: Analysis, names: dict[int, str]) -> Traits:
    steady = (finding for finding in analysis.snapshot.findings if not finding.kind.comes_and_goes)
    found: Traits = {("Findings", finding.id): f"{finding.severity}: {finding.title}" for finding in steady}
    return found | traits_of(analysis, names)


def _bandwidth_changes(figures: Iterable[tuple[Result, Result]]) -> Iterator[Change]:
    """The changed figures. Lone copies come first, and the largest changes first among those."""

    def rank(figure: tuple[Result, Result]) -> tuple[bool, bool, float]:
        was, now = figure
        return now.mode != "alone", now.route != PLAIN_COPY, -abs(round(rate_change(was, now), 1))

    for was, now in sorted(figures, key=rank):
        if change := rate_change(was, now):
            mode = "" if now.mode == "alone" else f" ({now.mode})"
            subject = f"{endpoint_name(now.src)} → {endpoint_name(now.dst)} {now.route}{mode}"
            rates = f"{rate_text(was.gbps or 0)} GB/s", f"{rate_text(now.gbps or 0)} GB/s ({change:+.0%})"
            yield Change("Bandwidth", subject, *rates)


def _nccl_changes(before: Analysis, after: Analysis, new_index: dict[int, int]) -> Iterator[Change]:
    def outcome(run: Collective | None) -> str:
        if run and run.verdict == "pass" and run.busbw_gbps:
            way = ", by P2P all the same" if run.ignored_p2p_off else ""
            return f"{rate_text(run.busbw_gbps)} GB/s at {size_text(run.size_bytes or 0)}{way}"
        return run.verdict if run else "not run"

    def standing(facts: Analysis) -> list[Collective]:
        return list(filter(None, (facts.collective(run.gpus, run.p2p, like=run) for run in facts.snapshot.collectives)))

    test_of = attrgetter("gpus", "p2p", "workload")
    old = {test_of(run): run for run in renumbered(standing(before), new_index)}
    new = {test_of(run): run for run in standing(after)}
    for test, run in (old | new).items():
        was, now = old.get(test), new.get(test)
        if was and now and was.verdict == now.verdict and have_same_pace(was, now):
            continue
        subject = f"{gpu_names(run.gpus)} {SETTING_WORDS[run.p2p]}"
        yield Change(
            "NCCL", f"{runner_name(run)} on {subject}" if run.workload else subject, outcome(was), outcome(now)
        )


def _slowdowns(figures: Iterable[tuple[Result, Result]]) -> str | None:
    """A sentence that names the fewest GPUs that account for the direct figures that fell by much."""
    fallen = slowdowns(figures)
    if len(fallen) < 2:
        return None
    typical = -statistics.median(change for _, change in fallen)
    gpus: list[int] = []
    left = [result.gpus for result, _ in fallen]
    while left:
        counts = Counter(gpu for ends in left for gpu in ends)
        gpus += [gpu for gpu, count in counts.items() if count == max(counts.values())]
        left = [ends for ends in left if not set(ends) & set(gpus)]
    return f"{gpu_names(gpus)} slowed down: {counted(len(fallen), 'figure')} fell, typically by {typical:.0%}."


def _problems(before: Analysis, after: Analysis, unproven: set[str], settled: Iterable[Development]) -> str | None:
    old, new = ({f.id for f in analysis.snapshot.findings if f.severity != "info"} for analysis in (before, after))
    retested = old - new - unproven
    events = {found.id for found in before.snapshot.findings if was_an_event(before, found)}
    may_return = retested & {*events, *(each.finding for each in settled if each.kind == "not-seen")}
    kinds = {
        "new": new - old,
        "still there": old & new,
        "no longer seen, but not retested": unproven,
        "not seen again": may_return,
        "gone": retested - may_return,
    }
    parts = [f"{counted(len(ids), 'problem')} {word} ({', '.join(sorted(ids))})" for word, ids in kinds.items() if ids]
    return "; ".join(parts) + "." if parts else None


def diff_lines(comparison: Comparison, width: int) -> list[Line]:
    label = Span("SIMULATED  " if "simulated" in comparison.sources else "", "warn")
    lines = wrapped(comparison.summary, width, "title", label)
    lines += development_lines(comparison.developments, comparison.dates[1], width)
    for name, at, status, headline in zip(
        ("Before", "After"), comparison.dates, comparison.statuses, comparison.headlines, strict=True
    ):
        lead = Span(f"{name:<8}", "dim")
        lines += wrapped(f"{date_text(at) if at else 'date unknown'}, {status}: {headline}", width, "", lead)
    lines += [row for note in comparison.notes for row in wrapped(note, width, "warn")]
    for section, group in groupby(comparison.changes, lambda change: change.section):
        changes = list(group)
        absent = "not raised" if section == "Findings" else "unknown"
        texts = [f"{change.subject}: {change.before or absent} → {change.after or absent}" for change in changes]
        most = _MOST_RATES if section == "Bandwidth" else _MOST_ROWS
        lines += [*section_title(section), *bulleted(texts[:most], width)]
        if len(changes) > most:
            lines.append(line(Span(f"and {len(changes) - most} more; --json lists them all", "dim")))
    return lines
