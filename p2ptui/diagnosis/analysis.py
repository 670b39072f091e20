"""From a bare snapshot to one with cliques, expectations, findings, coverage and a status."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import FrozenInstanceError
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import NoReturn

from msgspec.structs import replace

from p2ptui.diagnosis import rules
from p2ptui.diagnosis.facts.facts import Facts
from p2ptui.diagnosis.facts.not_run import (
    UNJUDGED_SPEEDS,
    has_unjudged_speeds,
    lacks_a_full_test,
    not_run_text,
    tests_not_run,
)
from p2ptui.diagnosis.facts.outcomes import FAILED_STATES
from p2ptui.diagnosis.findings.rule import Rule
from p2ptui.diagnosis.findings.stated import refusals_of_access, stated
from p2ptui.diagnosis.findings.suspects import ruled_out
from p2ptui.diagnosis.judged import Judged
from p2ptui.diagnosis.judgement import headline_of, status_of
from p2ptui.diagnosis.rules.thin_evidence import or_stated
from p2ptui.diagnosis.speed import typical
from p2ptui.diagnosis.speed.bus_bandwidth import expected_of, slowness
from p2ptui.diagnosis.speed.published import Typical
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.catalogue import DEATHS, KINDS, REPORTED_FAILURE
from p2ptui.model.collectives import PYTORCH, Collective
from p2ptui.model.findings import SEVERITIES, Finding
from p2ptui.model.formatting import counted, gpu_names
from p2ptui.model.results import OWN_TOOL, Result
from p2ptui.model.snapshot import Cliques, ExtraTest, Snapshot
from p2ptui.model.standing import Kind, Outcome
from p2ptui.topology.cliques import maximal_cliques


def _rules_by_rank() -> list[Rule]:
    modules = (import_module(found.name) for found in iter_modules(rules.__path__, f"{rules.__name__}."))
    found = {value for module in modules for value in vars(module).values() if isinstance(value, Rule)}
    return sorted(map(or_stated, found), key=lambda rule: list(KINDS).index(rule.kind.id))


RULES = _rules_by_rank()


class Analysis(Judged):
    """The judged facts, with a snapshot that has its findings, status and headline. Any thread may read it."""

    def __init__(self, facts: Judged, concluded: Snapshot) -> None:
        vars(self).update(vars(facts), snapshot=concluded)

    def __setattr__(self, name: str, value: NoReturn) -> None:
        raise FrozenInstanceError(f"an Analysis is frozen, so {name} cannot be set")

    @cached_property
    def is_fully_tested(self) -> bool:
        """Whether every link has had what a plain `check` gives it. It is kept, since the footer asks at each key."""
        return not lacks_a_full_test(self)


def analyse(snapshot: Snapshot) -> Analysis:
    facts = _without_outdated_figures(Judged(snapshot))
    findings = _without_explained_failures(facts, [found for rule in RULES if (found := rule(facts))])
    findings.sort(key=lambda found: SEVERITIES.index(found.severity))
    not_run = tests_not_run(facts)
    concluded = replace(
        snapshot,
        pairs=facts.pairs,
        nics=facts.nics,
        cliques=_cliques(facts),
        results=(*_with_expectations(facts), *facts.avoided_results),
        collectives=(*(_run_with_expectation(facts, run) for run in facts.snapshot.collectives), *facts.avoided_runs),
        findings=tuple(findings),
        coverage=_coverage(facts, not_run),
        not_run=not_run,
        ruled_out=ruled_out(facts),
    )
    concluded = replace(concluded, status=status_of(concluded))
    return Analysis(facts, replace(concluded, headline=headline_of(facts, concluded)))


def _without_explained_failures(facts: Facts, findings: list[Finding]) -> list[Finding]:
    """A job that dies of one cause logs many errors, so the unread ones count only where no finding explains it."""
    is_explained = any(f.severity == "error" or (f.severity == "warning" and f.kind in DEATHS) for f in findings)
    if not (is_explained or refusals_of_access(facts)) or stated(facts, REPORTED_FAILURE):
        return findings
    # One that names a GPU is a tool's verdict on that GPU, and no echo of the death.
    return [found for found in findings if found.kind is not REPORTED_FAILURE or found.gpus]


def slow_outcomes(facts: Judged) -> list[Outcome]:
    """Every figure that is slow by any yardstick, of transfers and of NCCL."""
    collapsed = (flow.result for run in facts.all_to_alls for flow in run.collapsed)
    slow_runs = (run for run in facts.snapshot.collectives if slowness(facts, run))
    lone = [*(result for result, _ in facts.slow_results), *(slow.result for slow in facts.slow_routes)]
    return [*facts.slow_beside_siblings, *lone, *collapsed, *slow_runs]


def _still_needed(outcomes: tuple[Kind, ...], for_speed: bool, to_avoid: bool) -> tuple[Kind, ...]:
    return tuple(each for each in outcomes if for_speed or not each.outdated or (to_avoid and each.p2p_refused))


def _without_outdated_figures(facts: Judged) -> Judged:
    """Drop outdated figures, unless a finding needs them: as slow ones, as yardsticks, or to avoid a failure."""
    snapshot = facts.snapshot
    slow_kinds = {type(each) for each in slow_outcomes(facts) if each.outdated}
    needs_yardsticks = Result in slow_kinds or bool(facts.slow_beside_siblings)
    results = _still_needed(snapshot.results, needs_yardsticks, bool(facts.avoided_results))
    runs = _still_needed(snapshot.collectives, Collective in slow_kinds, bool(facts.avoided_runs))
    if (len(results), len(runs)) == (len(snapshot.results), len(snapshot.collectives)):
        return facts
    return Judged(replace(snapshot, results=results + facts.avoided_results, collectives=runs + facts.avoided_runs))


def _cliques(facts: Facts) -> Cliques:
    permitted, cut_short = maximal_cliques((pair.a, pair.b) for pair in facts.pairs if pair.permitted)
    verified, also_cut_short = maximal_cliques((pair.a, pair.b) for pair in facts.pairs if facts.is_verified(pair))
    present = [pair for pair in facts.pairs if all(gpu.state != "lost" for gpu in facts.cards_of(pair))]
    known = bool(facts.gpus) and all(pair.permitted is not None for pair in present)
    judged = any(result.is_p2p and result.verdict not in ("skipped", "unchecked") for result in facts.snapshot.results)
    return Cliques(
        permitted if known else None,
        verified if judged or (known and not permitted) else None,
        cut_short or also_cut_short,
    )


def _as_range(like_it: Typical | None) -> tuple[float, float] | None:
    return (like_it.low, like_it.high) if like_it else None


def _run_with_expectation(facts: Facts, run: Collective) -> Collective:
    typical_gbps = _as_range(typical.of_all_reduce(facts, run))
    return replace(run, expected_busbw_range_gbps=expected_of(facts, run), typical_busbw_gbps=typical_gbps)


def _with_expectations(facts: Facts) -> Iterator[Result]:
    for result, like_it in zip(facts.snapshot.results, typical.of_transfers(facts), strict=True):
        yield _with_expectation(facts, replace(result, typical_gbps=_as_range(like_it)))


def _with_expectation(facts: Facts, result: Result) -> Result:
    expected = facts.expect(result.src, result.dst, result.direct is not False) if result.mode == "alone" else None
    if expected is None:
        return result
    low, high = round(expected.low_gbps, 2), round(expected.high_gbps, 2)
    design = facts.design(result.src, result.dst, result.direct is not False)
    return replace(
        result,
        expected_gbps=low if expected.hops_known else None,
        expected_range_gbps=(low, high),
        design_gbps=round(design.nominal_gbps, 2) if design else None,
    )


def _coverage(facts: Facts, not_run: tuple[ExtraTest, ...]) -> str:
    pairs = Counter(_word(facts.outcomes.state(pair.a, pair.b)) for pair in facts.pairs)
    hosts = Counter(_word(facts.outcomes.state(gpu, HOST)) for gpu in facts.gpus)
    parts = []
    for tally, noun in ((pairs, "pair"), (hosts, "host link")):
        rest = "".join(f", {count} {word}" for word, count in sorted(tally.items()) if word != "verified")
        if tally:
            parts.append(f"{tally['verified']} of {counted(tally.total(), noun)} verified{rest}")
    parts += [*_tools(facts), *_quickness(facts)]
    if has_unjudged_speeds(facts):
        parts.append(UNJUDGED_SPEEDS)
    if not_run and (facts.snapshot.results or facts.snapshot.collectives):  # else it already says that nothing ran
        parts.append(not_run_text(not_run))
    return "; ".join(parts) or "no GPU is known"


def _tools(facts: Facts) -> Iterator[str]:
    for name, is_pytorch in (("NCCL", False), ("PyTorch", True)):
        if runs := [run for run in facts.snapshot.collectives if (run.tool == PYTORCH) == is_pytorch]:
            yield f"{name} {_outcome_of(runs)}"


def _outcome_of(runs: list[Collective]) -> str:
    if any(run.failed for run in runs):
        return "failed"
    if passes := [run for run in runs if run.verdict == "pass" and run.p2p == "default"]:
        return f"{'partly run' if any(run.is_undone for run in runs) else 'passed'} on {gpu_names(passes[0].gpus)}"
    if any(not run.is_own and run.verdict == "unchecked" for run in runs):
        return "timed, with no data checked"
    if all(run.outdated for run in runs):
        return "timed earlier"
    return "partly run" if any(run.verdict == "pass" for run in runs) else "skipped"


def _quickness(facts: Facts) -> list[str]:
    own = [result for result in facts.snapshot.results if result.tool == OWN_TOOL and result.verdict == "pass"]
    if own and all(result.quick for result in own):
        return ["quick check only"]
    ends: list[tuple[int, Endpoint]] = [*((pair.a, pair.b) for pair in facts.pairs), *((g, HOST) for g in facts.gpus)]
    count = sum(facts.outcomes.passed_only_quickly(*cell) for cell in ends)
    return [f"{count} of these had only a quick check"] if count else []


def _word(state: str) -> str:
    if state in FAILED_STATES:
        return "failed"
    return {"staged": "refused", "partial": "partly verified", "unchecked": "untested"}.get(state, state)
