"""Which keys matter now: the hints beside the headline, and the few keys of the footer."""

from collections.abc import Iterator

from p2ptui.diagnosis.facts.not_run import untried_tests
from p2ptui.diagnosis.findings.suspects import request_for_more
from p2ptui.diagnosis.judgement import lead_finding
from p2ptui.jobs.plan import Options
from p2ptui.model.snapshot import ExtraTest
from p2ptui.report.lines import Line, Span, line
from p2ptui.rig.view import RigView
from p2ptui.ui.screens.layout import PaneName

_KEYS_OF_TESTS: dict[ExtraTest, tuple[str, str]] = {
    "nccl": ("NCCL", "n"),
    "together": ("all at once", "t"),
    "torch": ("PyTorch", "T"),
}
_KEYS_OF_PANES: dict[PaneName, tuple[str, ...]] = {
    "tree": ("v", "space"),
    "matrix": ("v", "m"),
    "detail": ("v",),
    "jobs": ("A",),
    "cliques": ("v", "n", "Esc"),
    "findings": ("Enter", "y", "A", "P", "Esc"),
}


def hints(view: RigView, options: Options) -> Iterator[Line]:
    """Sentences on the keys to press next."""
    lead = lead_finding(view.snapshot.findings)
    if lead and lead.severity != "info":
        yield line("Press ", _key("f"), " for the cause and the fix.")
    elif lead and not view.is_testing:
        yield line("Press ", _key("f"), " for why.")
    elif not view.can_run and request_for_more(view.analysis):
        yield line("Press ", _key("f"), " for how to get a fuller answer.")
    next_tests = keys_of_next_tests(view, options)
    if next_tests and options != options.in_full:
        yield line("Press ", _key("r"), " to test in full: the options (", _key("o"), ") limit the other keys.")
    elif "a" in next_tests:
        yield line("Press ", _key("a"), " to test every link, or ", _key("r"), " to add NCCL and the rest.")
    elif next_tests:
        named = (_KEYS_OF_TESTS[test] for test in untried_tests(view.snapshot))
        parts = [part for name, key in named for part in (", ", f"{name} (", _key(key), ")")]
        yield line("Press ", _key("r"), " to run the rest: ", *parts[1:], ".")


def keys_of_next_tests(view: RigView, options: Options) -> tuple[str, ...]:
    """The keys whose tests would tell something new."""
    if not view.can_run or view.is_testing:
        return ()
    if view.has_links_to_test:
        return ("a", "r") if options == options.in_full else ("r",)
    return ("r",) if untried_tests(view.snapshot) else ()


def main_keys(view: RigView, options: Options, pane: PaneName) -> list[str]:
    """The names of the keys for the main screen's footer, the most useful first."""
    if pane == "findings":
        return ["x", *_KEYS_OF_PANES[pane]]
    to_the_findings = ["f"] if lead_finding(view.snapshot.findings) or not view.can_run else []
    return ["x", *to_the_findings, *keys_of_next_tests(view, options), "Tab", *_KEYS_OF_PANES[pane], "w", "d"]


def _key(name: str) -> Span:
    return Span(name, "key")
