"""One sentence on a pair, a host link or a GPU."""

from p2ptui.diagnosis.facts.refusal_reasons import normal_reason, refusal, status_text
from p2ptui.diagnosis.findings.symptoms import collective_symptom, subject, symptom
from p2ptui.diagnosis.judged import Judged
from p2ptui.diagnosis.speed.figures import exceeded_wire
from p2ptui.diagnosis.speed.pace import pace
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.collectives import SETTING_WORDS, runner_name
from p2ptui.model.formatting import gpu_names, rate_text
from p2ptui.model.machine import Pair
from p2ptui.model.results import Result


def verdict(facts: Judged, a: Endpoint, b: Endpoint) -> str:
    caveat = " This was a quick check." if facts.outcomes.passed_only_quickly(a, b) else ""
    return _state_in_words(facts, a, b) + caveat


def _state_in_words(facts: Judged, a: Endpoint, b: Endpoint) -> str:
    gpus = sorted({end for end in (a, b) if isinstance(end, int)})
    state, results = facts.outcomes.state(a, b), facts.outcomes.between(a, b)
    if graver := _trouble_of_a_gpu(facts, gpus) or _failure_of_nccl_alone(facts, a, b):
        return graver
    match state:
        case "corrupt" | "hang" | "error":
            return _failure(facts, [result for result in results if result.verdict == state])
        case "staged" | "refused":
            return f"{why_refused(facts, facts.pair(*gpus))} {_way_through_the_host(facts, a, b)}"
        case "verified":
            return f"Verified: every byte arrived{_speed(facts, a, b)}"
        case "partial":
            return f"Partly verified: the bytes checked arrived{_speed(facts, a, b)}"
        case "unchecked":
            return f"Not verified: {results[0].tool} timed it without comparing the data."
        case "skipped":
            return f"Not tested: {next(result.reason for result in results if result.verdict == 'skipped')}."
        case "untested":
            return _untested(facts, gpus)


def _trouble_of_a_gpu(facts: Judged, gpus: list[int]) -> str | None:
    if lost := facts.lost_gpus.intersection(gpus):
        what_happened = "fell off the bus" if lost <= facts.fallen_gpus else "cannot be reached by the driver"
        return f"{gpu_names(lost)} {what_happened}."
    if faulty := facts.outcomes.faulty_gpus.intersection(gpus):
        failures = [result for result in facts.outcomes.local_failures if result.src in faulty]
        return f"{subject(failures, 'Copies')} inside {gpu_names(faulty)} fail, so nothing that uses it can be trusted."
    return None


def _failure_of_nccl_alone(facts: Judged, a: Endpoint, b: Endpoint) -> str | None:
    run, state = facts.outcomes.collective_failure(a, b), facts.outcomes.state(a, b)
    if not run or any(result.verdict == state for result in facts.outcomes.between(a, b)):
        return None
    though = ", though plain copies pass" if facts.outcomes.copies_passed(a, b) else ""
    return f"{runner_name(run)} {collective_symptom(run)} on this pair {SETTING_WORDS[run.p2p]}{though}."


def _way_through_the_host(facts: Judged, a: Endpoint, b: Endpoint) -> str:
    staged = lead_figure(facts, a, b)
    outcome = "arrive intact" if facts.outcomes.state(a, b) == "staged" else "go"
    rate = f" at {rate_text(staged.gbps)} GB/s" if staged and staged.gbps else ""
    return f"Copies {outcome} through the host{rate}."


def _untested(facts: Judged, gpus: list[int]) -> str:
    if hidden := [gpu for gpu in gpus if facts.gpus[gpu].state == "hidden"]:
        return f"Not tested: CUDA_VISIBLE_DEVICES hides {gpu_names(hidden)}."
    if len(gpus) < 2:
        return "Not tested."
    if facts.pair(*gpus).permitted:
        return "Permitted, but not verified: the driver's yes does not mean that the bytes arrive."
    return "Not tested, and whether the driver permits it is unknown."


def why_refused(facts: Judged, pair: Pair) -> str:
    status = refusal(pair)
    reason = normal_reason(facts, pair) or (status_text(status) if status else "CUDA gives no reason")
    return f"The driver refuses P2P: {reason}."


def _failure(facts: Judged, failures: list[Result]) -> str:
    first = failures[0]
    if not first.is_p2p:
        return f"{subject(failures, 'Copies')} through the host {symptom(failures)}. Do not run jobs on this."
    if facts.outcomes.copies_passed(first.src, first.dst):
        return f"{subject(failures, 'Direct copies')} {symptom(failures)}, though plain copies pass."
    staged = facts.outcomes.figure(first.src, first.dst, direct=False)
    control = "; through the host they are clean" if staged and staged.verdict == "pass" else ""
    return f"{subject(failures, 'Direct copies')} {symptom(failures)}{control}. Run no job on this pair with P2P on."


def lead_figure(facts: Judged, a: Endpoint, b: Endpoint) -> Result | None:
    """The one figure that stands for a pair or a host link: that of its worse direction."""
    figures = filter(None, (facts.outcomes.shown_figure(a, b), facts.outcomes.shown_figure(b, a)))
    return min(figures, key=lambda figure: (pace(facts, figure) != "slow", figure.gbps or 0.0), default=None)


def _speed(facts: Judged, a: Endpoint, b: Endpoint) -> str:
    figure = lead_figure(facts, a, b)
    if not (figure and figure.gbps) or (figure.direct is False and a != b):
        return "."
    rate = f", at {rate_text(figure.gbps)} GB/s"
    if exceeded_wire(facts, figure):
        return f"{rate}, which is faster than the wire and cannot be trusted."
    if facts.has_a_slow_route(a, b) and pace(facts, figure) != "slow":
        return f"{rate} by plain copies, but another route is slow."
    pace_words = {
        "slow": ", which is slow",
        "low": ", which is low",
        "capped": ", held down by a slot or a setting",
        "normal": f", which is normal for {'this link' if HOST in figure.cell else 'this path'}",
        "unknown": ", but the copies were too small to judge speed" if figure.is_too_small else "",
    }
    return f"{rate}{pace_words[pace(facts, figure)]}."
