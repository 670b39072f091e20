"""All that is known of whatever has the cursor."""

from p2ptui.model.base import HOST
from p2ptui.model.findings import Finding, Remedy
from p2ptui.model.formatting import gpu_names
from p2ptui.report.documents.answer import answered_finding_lines
from p2ptui.report.lines import Line, Span, bulleted, wrapped
from p2ptui.report.views.detail import detail, title
from p2ptui.report.views.findings import remedy_lines
from p2ptui.report.views.node_detail import clique_detail, node_detail, node_title
from p2ptui.report.views.tree_outline import Entry
from p2ptui.rig.view import RigView
from p2ptui.ui.panes.canvas import Canvas
from p2ptui.ui.selection import ChosenClique, FoldedNotes, Selection, Subject


class DetailPane(Canvas):
    def __init__(self) -> None:
        super().__init__("detail")
        self._subject_name = ""

    def update(self, view: RigView, selection: Selection) -> None:
        name, lines = self._describe(view, selection.subject)
        if name != self._subject_name and self.scroll_offset.y:
            self.scroll_home(animate=False)
        self._subject_name = name
        self.set_title(name)
        self.show(lines)

    def _describe(self, view: RigView, subject: Subject) -> tuple[str, list[Line]]:
        analysis, width = view.analysis, self.columns
        match subject:
            case Finding():
                return f"Finding: {subject.id}", answered_finding_lines(subject, view.snapshot.findings, width)
            case FoldedNotes(notes):
                return "Notes", bulleted((f"{note.title}." for note in notes), width)
            case Remedy():
                return "For a fuller answer", remedy_lines(subject, Span(""), width, wrap_commands=True)
            case Entry():
                return node_title(analysis, subject.node), node_detail(analysis, subject, width)
            case ChosenClique(gpus):
                hint = wrapped("v verifies it, n runs NCCL on it, and Enter marks it.", width, "key") * view.can_run
                return gpu_names(gpus), [*clique_detail(analysis, gpus, width), *hint]
            case (a, b) if (a, b) != (HOST, HOST):
                return title(a, b), detail(analysis, a, b, width, view.access)
        return "Detail", wrapped("Nothing is under the cursor.", width, "dim")
