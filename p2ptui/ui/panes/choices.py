"""The two lists of the main screen: findings and cliques."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from p2ptui.diagnosis.findings.suspects import request_for_more
from p2ptui.diagnosis.judgement import lead_finding
from p2ptui.model.findings import Finding, Remedy
from p2ptui.model.formatting import counted
from p2ptui.report.lines import Line, Span, line, marked
from p2ptui.report.marks import SEVERITY_MARKS
from p2ptui.report.views.cliques import Clique, why_no_cliques
from p2ptui.rig.view import RigView
from p2ptui.ui.palette import palette_of
from p2ptui.ui.panes.canvas import as_text
from p2ptui.ui.selection import ChosenClique, FindingsRow, FoldedNotes


class Choices(OptionList):
    """A list whose cursor, while it has the focus, stays on the same entry when the entries change."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
        Binding("g", "first", show=False),
        Binding("G", "last", show=False),
    ]

    class Resized(Message):
        """The list's size changed, so its rows need wrapping again."""

    def __init__(self, id: str, title: str | None = None) -> None:
        super().__init__(id=id, markup=False)
        self.border_title = title
        self._shown: tuple[object, ...] = ()

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        # A key can come before a pane that was hidden is laid out, and Textual would raise.
        return bool(self.size.height) or action not in ("page_up", "page_down")

    def set_choices(
        self, choices: Sequence[tuple[str, Sequence[Line]]], if_none: str = "", first: str | None = None
    ) -> None:
        """Show the choices, each a key and its rows. The same ones again are ignored, which saves a repaint."""
        palette = palette_of(self.app.current_theme)
        if (palette, if_none, *choices) == self._shown:
            return
        self._shown = palette, if_none, *choices
        keys = [key for key, _ in choices]
        # Out of focus, the cursor belongs on whatever has become the most important.
        before = self.highlighted_option.id if self.highlighted_option and self.has_focus else None
        options = [Option(Text("\n").join(as_text(row, palette) for row in rows), key) for key, rows in choices]
        self.set_options(options or [Option(if_none, disabled=True)])
        if keys:
            self.highlighted = keys.index(before) if before in keys else keys.index(first) if first in keys else 0


class FindingsPane(Choices):
    """The findings, gravest first. Notes that change nothing are folded into one row, which Enter opens."""

    def __init__(self, shows_notes: bool = False) -> None:
        super().__init__("findings", "Findings")
        self.shows_notes = shows_notes
        self._subjects: list[FindingsRow] = []

    @property
    def subject(self) -> FindingsRow | None:
        return self._subjects[self.highlighted or 0] if self._subjects else None

    @property
    def remedies(self) -> Sequence[Remedy]:
        """The steps of the row under the cursor."""
        if isinstance(self.subject, Remedy):
            return (self.subject,)
        return self.subject.remedies if isinstance(self.subject, Finding) else ()

    def update(self, view: RigView) -> None:
        findings = view.snapshot.findings
        notes = tuple(found for found in findings if found.severity == "info" and found.kind.is_background)
        self._subjects = [found for found in findings if found not in notes]
        if notes:
            self._subjects += [FoldedNotes(notes), *(notes if self.shows_notes else ())]
        if request := request_for_more(view.analysis):
            self._subjects.append(request)
        lead = lead_finding(findings)
        self.set_choices(list(map(self._choice, self._subjects)), "Nothing to report.", lead.id if lead else None)
        self.set_class(all(found.severity == "info" for found in findings), "calm")

    def _choice(self, subject: FindingsRow) -> tuple[str, list[Line]]:
        if isinstance(subject, Remedy):
            return "request", [line(Span("→ ", "accent"), "How to get a fuller answer")]
        if isinstance(subject, Finding):
            return subject.id, self._rows_of(subject)
        text = f"{counted(len(subject.notes), 'note')} on what is normal here"
        return "notes", [line(Span("- " if self.shows_notes else "+ ", "accent"), Span(text, "dim"))]

    def _rows_of(self, finding: Finding) -> list[Line]:
        role = "dim" if finding.severity == "info" else ""
        return marked(SEVERITY_MARKS[finding.severity], finding.title, (self.size.width or 80) - 1, role)


class CliquesPane(Choices):
    def __init__(self) -> None:
        super().__init__("cliques", "Cliques: groups that may talk directly")
        self._cliques: list[Clique] = []

    @property
    def clique(self) -> ChosenClique | None:
        return ChosenClique(self._cliques[self.highlighted or 0]) if self._cliques else None

    def update(self, view: RigView, rows: Mapping[Clique, Line]) -> None:
        self._cliques = list(rows)
        self.set_choices([(str(clique), [row]) for clique, row in rows.items()], why_no_cliques(view.analysis))
