"""The one-line bars: the machine at the top, the tabs, and the keys at the bottom."""

from collections.abc import Sequence

from textual.binding import Binding
from textual.message import Message

from p2ptui.model.snapshot import Snapshot
from p2ptui.report.lines import Line, Span, clipped, line, padded, text_of
from p2ptui.report.summary import badge, hardware
from p2ptui.ui.canvas import Bar

_ALWAYS_SHOWN = ("help", "quit", "back")


class TitleBar(Bar):
    def __init__(self) -> None:
        super().__init__("title")

    def update(self, snapshot: Snapshot, status: Line) -> None:
        label = line(Span(f" {badge(snapshot)} ", "badge"), " ") if badge(snapshot) else ()
        right = (*label, *status)
        room = self.columns - len(text_of(right))
        self.show(
            [(*padded(line(Span(" p2ptui ", "title accent"), clipped(hardware(snapshot), room - 9)), room), *right)]
        )


class ChoiceBar(Bar):
    """A row of labels, each of which can be clicked."""

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._choices: list[tuple[str, Line]] = []

    def set_choices(self, choices: list[tuple[str, Line]]) -> None:
        self._choices = choices
        self.show([tuple(span for _, spans in choices for span in spans)])

    def clicked(self, column: int, row: int) -> None:
        for choice, spans in self._choices:
            column -= len(text_of(spans))
            if column < 0:
                self.choose(choice)
                return

    def choose(self, choice: str) -> None:
        raise NotImplementedError


class TabBar(ChoiceBar):
    class Chosen(Message):
        def __init__(self, pane: str) -> None:
            super().__init__()
            self.pane = pane

    def update(self, tabs: Sequence[tuple[str, str]], current: str) -> None:
        choices = [
            (pane, line(" ", Span(f" {name} ", "cursor accent" if pane == current else "dim"))) for pane, name in tabs
        ]
        self.set_choices(choices)

    def choose(self, choice: str) -> None:
        self.post_message(self.Chosen(choice))


class KeyBar(ChoiceBar):
    """The keys that apply now. Unlike Textual's footer, it drops the least needed to keep help and quit in view."""

    def __init__(self) -> None:
        super().__init__("keys")

    def update(self) -> None:
        shown: dict[str, Binding] = {}
        for active in self.screen.active_bindings.values():
            if active.binding.show and active.enabled:
                shown.setdefault(active.binding.description, active.binding)
        entries = [
            (binding.key, line(Span(f" {self.app.get_key_display(binding)}", "key"), Span(f" {name} ", "dim")), name)
            for name, binding in sorted(shown.items(), key=lambda item: item[0] in _ALWAYS_SHOWN)
        ]
        while sum(len(text_of(spans)) for _, spans, _ in entries) > self.columns + 2:
            optional = [entry for entry in entries if entry[2] not in _ALWAYS_SHOWN]
            if not optional:
                break
            entries.remove(optional[-1])
        self.set_choices([(key, spans) for key, spans, _ in entries])

    def choose(self, choice: str) -> None:
        self.app.simulate_key(choice)
