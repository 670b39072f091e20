"""What every screen shows: the machine and the one judgement at the top, and the status at the bottom."""

import time
from collections.abc import Iterable, Sequence

from textual.binding import Binding
from textual.screen import Screen

from p2ptui.jobs.plan import Options
from p2ptui.report.compare.history import development_lines
from p2ptui.report.lines import Line, Span, clipped, line, padded, width_of, wrapped
from p2ptui.report.summary import badge, hardware, status_span, tally, verdict_so_far
from p2ptui.report.views.activity import activity_line, request_lines
from p2ptui.rig.view import RigView
from p2ptui.ui.guidance import hints
from p2ptui.ui.keys import key_name
from p2ptui.ui.panes.canvas import Bar

_MOST_HEADLINE_ROWS, _MOST_FOOTER_KEYS = 6, 8
_TESTING = Span("▸ TESTING  ", "accent")


class TitleBar(Bar):
    def __init__(self) -> None:
        super().__init__("title")

    def update(self, view: RigView) -> None:
        snapshot = view.snapshot
        stale = Span(f"links {view.stale_s:.0f} s OLD  " if view.stale_s else "", "warn")
        origin = badge(snapshot) or ("" if view.can_run else "SAVED")  # a live host's snapshot, opened later
        label = Span(f" {origin} " if origin else "", "badge")
        right = (*line(stale), *tally(snapshot), *line(" ", label))
        room = self.columns + 1 - width_of(right)
        left = line(Span(" p2ptui ", "title accent"), clipped(hardware(snapshot), room - 9))
        self.show([(*padded(left, room), *right)])


class Headline(Bar):
    def __init__(self) -> None:
        super().__init__("headline")
        self._drawn_from: tuple[object, ...] = ()

    def update(self, view: RigView, options: Options | None = None) -> None:
        """Given the options of jobs, it also says which keys to press next."""
        drawn_from = view.analysis, view.is_testing, view.question, options, self.columns
        if drawn_from == self._drawn_from:
            return
        self._drawn_from = drawn_from
        status, text = _judgement(view)
        rows = wrapped(text, self.columns, "title", Span(f" {status.text}", f"title {status.role}"))
        for hint in hints(view, options) if options else ():
            if width_of((*rows[-1], *hint)) + 2 <= self.columns:
                rows[-1] += (Span("  "), *hint)
            else:
                rows.append((Span(" " * (len(status.text) + 1)), *hint))
        news = development_lines(view.snapshot.since, time.time(), self.columns - 1, most=1, rest="H lists them all")
        rows += ((Span(" "), *row) for row in news)
        self.show(rows)
        self.styles.height = min(len(rows), _MOST_HEADLINE_ROWS)


def _judgement(view: RigView) -> tuple[Span, str]:
    """The status and the headline. While tests run, a fault shows at once, but an all-clear waits for their end."""
    snapshot = view.snapshot
    if not view.can_run:
        return status_span(snapshot), snapshot.headline or ""
    if not view.is_testing:
        return verdict_so_far(view.analysis)
    waiting = view.question and "The tests wait for your answer."
    if snapshot.status in ("failed", "warning"):
        return status_span(snapshot), f"{snapshot.headline} {waiting or 'Still testing.'}"
    return _TESTING, waiting or "No fault so far. The verdict comes when the tests end."


class StatusBar(Bar):
    def __init__(self) -> None:
        super().__init__("status")

    def update(self, view: RigView, when_idle: Line) -> None:
        if activity := view.activity:
            spans = activity_line(activity, 10, sum(request.stage == "queued" for request in view.requests))
        elif view.is_busy:
            spans = request_lines([request for request in view.requests if request.is_open], ())[0]
        else:
            spans = when_idle
        self.show([(Span(" "), *spans)])


class ButtonBar(Bar):
    """A row of labels, each of which runs an action when it is clicked. It ends with the last that fits whole."""

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._actions: list[str] = []  # one for each column

    def update(self, buttons: Sequence[tuple[Line, str]]) -> None:
        spans: Line = ()
        self._actions = []
        for label, action in buttons:
            if width_of((*spans, *label)) > self.columns + 2:  # the last label's trailing space may be cut
                break
            spans += label
            self._actions += [action] * width_of(label)
        self.show([spans])

    def clicked(self, column: int, row: int) -> None:
        if column < len(self._actions):
            self.call_next(self.app.run_action, self._actions[column], self.screen)


class KeyFooter(ButtonBar):
    def __init__(self, owner: Screen[None], bindings: Iterable[Binding]) -> None:
        """It keeps its screen, since a late key can reach one that is closing and has let go of its widgets."""
        super().__init__("footer")
        self._owner = owner
        self._by_name = {key_name(binding): binding for binding in bindings}

    def offer(self, names: Sequence[str]) -> None:
        """Show the keys for help and for leaving, and then the first few of the named ones that can be used now."""
        usable = [name for name in ("?", "q", *names) if self._is_usable(self._by_name[name])]
        self.update([self._button(name) for name in usable[:_MOST_FOOTER_KEYS]])

    def _is_usable(self, binding: Binding) -> bool:
        owner = self.app if binding.action.startswith("app.") else self._owner
        return bool(owner.check_action(binding.action.removeprefix("app.").partition("(")[0], ()))

    def _button(self, name: str) -> tuple[Line, str]:
        binding = self._by_name[name]
        return line(" ", Span(name, "key"), f" {binding.description} "), binding.action
