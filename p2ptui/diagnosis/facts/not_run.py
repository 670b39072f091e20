"""The tests that a machine could have had and has not. A fault that only they can show is not ruled out."""

from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from p2ptui.diagnosis.facts.facts import Facts
from p2ptui.diagnosis.facts.outcomes import FAILED_STATES, Outcomes
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.collectives import PYTORCH, Collective
from p2ptui.model.formatting import size_text
from p2ptui.model.results import OWN_TOOL, QUICK_BYTES, Result
from p2ptui.model.routes import HOST_PROGRAM_ROUTES, PROGRAM_ROUTES
from p2ptui.model.snapshot import ExtraTest, Snapshot
from p2ptui.model.standing import Outcome

UNJUDGED_SPEEDS = f"speed is not judged with copies under {size_text(QUICK_BYTES)}"
_NAMES: dict[ExtraTest, str] = {"nccl": "NCCL", "together": "transfers all at once", "torch": "PyTorch"}


def tests_not_run(facts: Facts) -> tuple[ExtraTest, ...]:
    """The tests that have not covered the GPUs in question: those of the tested pairs, or else all visible ones."""
    snapshot = facts.snapshot
    results = [r for r in snapshot.results if len(r.gpus) == 2 and r.was_tested and not r.outdated]
    runs = [run for run in snapshot.collectives if run.was_tested and not run.outdated]
    gpus = _gpus_of([*results, *runs]) or set(snapshot.visible_gpus)
    if len(gpus) < 2:
        return ()
    telling = [run for run in runs if gpus.issubset(run.gpus) and (run.p2p in ("default", "on") or run.failed)]
    can_have_nccl = facts.host.os != "windows"
    is_lacking: dict[ExtraTest, bool] = {
        "nccl": can_have_nccl and all(run.tool == PYTORCH for run in telling),
        "together": not _ran_together(results, gpus),
        "torch": can_have_nccl and all(run.tool != PYTORCH for run in telling),
    }
    return tuple(test for test, lacks in is_lacking.items() if lacks)


def untried_tests(snapshot: Snapshot) -> list[ExtraTest]:
    """The tests that `check --all` would add. It would not add a tool that was tried and could not run at all."""
    tried = {_test_of(run) for run in snapshot.collectives}
    could_not_run = tried - {_test_of(run) for run in snapshot.collectives if run.was_tested}
    return [test for test in _NAMES if test in snapshot.not_run and test not in could_not_run]


def _test_of(run: Collective) -> ExtraTest:
    return "torch" if run.tool == PYTORCH else "nccl"


def lacks_a_full_test(facts: Facts, accepts_quick: bool = False) -> bool:
    """Whether a pair or a host link of the visible GPUs has had less than a plain `check`, or `--quick`, gives it."""
    outcomes = facts.outcomes
    is_only_quick = not accepts_quick and any(outcomes.passed_only_quickly(*ends) for ends in _paths(facts))
    return is_only_quick or not all(_is_settled(outcomes, *ends) for ends in _paths(facts))


def has_unjudged_speeds(facts: Facts) -> bool:
    """Whether our copies on some pair or host link were too small for their speed to be judged."""
    return any(_has_a_small_figure(facts.outcomes, *ends) for ends in _paths(facts))


def _paths(facts: Facts) -> list[tuple[int, Endpoint]]:
    gpus = [gpu for gpu in facts.snapshot.visible_gpus if gpu not in facts.lost_gpus]
    return [*combinations(gpus, 2), *((gpu, HOST) for gpu in gpus)]


def _is_settled(outcomes: Outcomes, a: int, b: Endpoint) -> bool:
    """Whether a path has failed, or has passed by every route that it has, with copies that show its speed."""
    state = outcomes.state(a, b)
    if state not in ("verified", "staged") or _has_a_small_figure(outcomes, a, b):
        return state in FAILED_STATES
    of_programs = set(HOST_PROGRAM_ROUTES if b == HOST else PROGRAM_ROUTES)
    return state == "staged" or of_programs <= {result.route for result in outcomes.between(a, b)}


def _has_a_small_figure(outcomes: Outcomes, a: int, b: Endpoint) -> bool:
    figure = outcomes.shown_figure(a, b)
    return figure is not None and figure.tool == OWN_TOOL and figure.is_too_small


def _ran_together(results: Sequence[Result], gpus: set[int]) -> bool:
    """Whether these GPUs ran as a ring, and also all to all where more than one of their pairs does P2P."""
    loads = [result for result in results if not result.is_too_small]  # tiny copies crowd no link
    direct = [result for result in loads if result.is_p2p]
    in_a_ring = _gpus_of(result for result in loads if result.mode == "together")
    all_to_all = _gpus_of(result for result in direct if result.mode == "all-to-all")
    has_several_pairs = len({result.gpus for result in direct}) > 1
    return gpus <= in_a_ring | all_to_all and (all_to_all >= _gpus_of(direct) or not has_several_pairs)


def _gpus_of(outcomes: Iterable[Outcome]) -> set[int]:
    return {gpu for outcome in outcomes for gpu in outcome.gpus}


def not_run_text(tests: Collection[str]) -> str:
    return "not run: " + ", ".join(name for test, name in _NAMES.items() if test in tests)
