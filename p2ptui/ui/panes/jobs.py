"""Requests and how they ended, what ran on many GPUs at once, and the notes."""

from collections.abc import Iterator
from itertools import chain

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.report.compare.pastes import paste_sections
from p2ptui.report.documents.collectives import all_to_all_lines, nccl_lines
from p2ptui.report.documents.text import note_lines, together_lines
from p2ptui.report.lines import Line, Span, line, width_of, wrapped
from p2ptui.report.views.activity import request_lines
from p2ptui.rig.view import RigView
from p2ptui.ui.panes.canvas import Canvas

_REQUESTS_ON_TOP = 3


class JobsPane(Canvas):
    def __init__(self) -> None:
        super().__init__("jobs", "Jobs and notes")
        self._drawn_from: tuple[object, ...] = ()
        self._below: list[Line] = []

    def update(self, view: RigView) -> None:
        analysis, width = view.analysis, self.columns
        if (analysis, width) != self._drawn_from:
            self._drawn_from = analysis, width
            self._below = list(_lines_below(analysis, width))
        requests = [_fitted(spans, width) for spans in request_lines(view.requests, view.snapshot.findings)]
        newer, older = requests[:_REQUESTS_ON_TOP], requests[_REQUESTS_ON_TOP:]
        self.show([*chain(*newer), *self._below, *chain(*older)])


def _lines_below(analysis: Analysis, width: int) -> Iterator[Line]:
    for title, rows in paste_sections(analysis, width):
        if rows:
            yield from (line(Span(title, "accent")), *rows)
    for section in (nccl_lines, all_to_all_lines, together_lines, note_lines):
        yield from section(analysis, width)


def _fitted(spans: Line, width: int) -> list[Line]:
    """A request's line, with its last span wrapped if need be, since that may be a long reason."""
    if width_of(spans) <= width:
        return [spans]
    return [spans[:-1], *wrapped(spans[-1].text, width, spans[-1].role, Span("  "))]
