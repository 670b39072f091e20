"""The main screen: it keeps the selection, hands the view to its panes, and turns keys into requests."""

from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal, Vertical
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import OptionList

from p2ptui.diagnosis.judgement import lead_finding
from p2ptui.jobs.plan import Options
from p2ptui.model.base import HOST
from p2ptui.model.findings import Finding, Remedy
from p2ptui.report.lines import Line, Span, clipped, line, width_of
from p2ptui.report.views.activity import outcome_span
from p2ptui.report.views.tree_outline import Entry
from p2ptui.rig.runs.requests import RunJobs
from p2ptui.ui import exports
from p2ptui.ui.guidance import main_keys
from p2ptui.ui.keys import APP_KEYS, MAIN_KEYS, PANE_KEYS, WAY_OUT
from p2ptui.ui.panes.bars import ButtonBar, Headline, KeyFooter, StatusBar, TitleBar
from p2ptui.ui.panes.canvas import Canvas
from p2ptui.ui.panes.choices import Choices, CliquesPane, FindingsPane
from p2ptui.ui.panes.detail import DetailPane
from p2ptui.ui.panes.jobs import JobsPane
from p2ptui.ui.panes.matrix import MatrixPane
from p2ptui.ui.panes.tree import TreePane
from p2ptui.ui.screens.layout import PANES, PaneName, is_narrow, layout_for
from p2ptui.ui.selection import FoldedNotes, Selection, Subject
from p2ptui.ui.session import Session
from p2ptui.ui.tasks import CannotRunError, Tasks

_SAVED_HAS_NO_JOBS = "This is saved output, so jobs and the watch are off: run p2ptui on that host."
_OF_TOOLS = ("nccl", "pytorch")  # the tasks whose figures are among the jobs, and not in the matrix
_TAB_NAMES: dict[PaneName, str] = {name: "Pairs" if name == "matrix" else name.capitalize() for name in PANES}


class MainScreen(Screen[None], inherit_bindings=False):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        *WAY_OUT,
        *MAIN_KEYS,
        *PANE_KEYS,
        Binding("shift+tab", "step(-1)", show=False),
        *(Binding(str(number), f"copy_remedy({number})", show=False) for number in range(1, 10)),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.title_bar, self.headline, self.status_bar = TitleBar(), Headline(), StatusBar()
        self._tabs, self.footer = ButtonBar("tabs"), KeyFooter(self, (*WAY_OUT, *MAIN_KEYS, *PANE_KEYS, *APP_KEYS))
        self.tree_pane, self.matrix, self.detail = TreePane(), MatrixPane(session.view.analysis), DetailPane()
        view = session.view
        has_lead = lead_finding(view.snapshot.findings) is not None
        # In saved output with nothing wrong, a note such as "an idle link is normal" is often the very answer.
        self.findings = FindingsPane(shows_notes=not (view.can_run or has_lead))
        self.jobs, self.cliques = JobsPane(), CliquesPane()
        widgets = self.tree_pane, self.matrix, self.detail, self.jobs, self.findings, self.cliques
        self._panes: dict[PaneName, Widget] = dict(zip(PANES, widgets, strict=True))
        self._left, self._right, self._lower = Vertical(id="left"), Vertical(id="right"), Container(id="lower")
        self.marks: frozenset[int] = frozenset()
        # Somebody who opens a file has a question, and the findings answer it.
        self.pane: PaneName = "findings" if not view.can_run and (has_lead or not view.snapshot.gpus) else "matrix"
        self._subject_pane: PaneName = self.pane
        self._awaits_verdict = self._is_redraw_due = False

    def compose(self) -> ComposeResult:
        if self.pane == "matrix" and is_narrow(self.app.size):  # where only one of the two fits, the tree comes first
            self.pane = "tree"
        self._arrange()  # before the panes are mounted, or each would be styled twice
        yield from (self.title_bar, self.headline, self._tabs)
        with Horizontal(id="panes"):
            with self._left:
                yield from (self.tree_pane, self.cliques, self.findings)
            with self._right:
                yield self.matrix
                with self._lower:
                    yield from (self.detail, self.jobs)
        yield from (self.status_bar, self.footer)

    def on_mount(self) -> None:
        self._focus_pane()

    @property
    def selection(self) -> Selection:
        subjects: dict[PaneName, Subject] = {
            "tree": self.tree_pane.row.entry if self.tree_pane.row else None,
            "matrix": self.matrix.cursor,
            "findings": self.findings.subject,
            "cliques": self.cliques.clique,
        }
        subject = subjects[self._subject_pane]
        return Selection(self.matrix.cursor, self.marks, subject, self._gpus_below(subject))

    @on(Canvas.Resized)
    @on(Choices.Resized)
    @on(OptionList.OptionHighlighted)
    @on(events.Resize)
    @on(events.ScreenResume)
    def redraw_soon(self) -> None:
        """Redraw once for all the messages that wait, since a change of layout sends one for each pane."""
        if not self._is_redraw_due:
            self._is_redraw_due = True
            self.call_later(self.redraw)

    @on(MatrixPane.Moved)
    def redraw(self) -> None:
        self._is_redraw_due = False
        view = self.session.view
        for pane in (self.title_bar, self.findings, self.jobs):
            pane.update(view)
        self.cliques.update(view, self.session.clique_rows(view.analysis))
        self.headline.update(view, None if self._subject_pane == "findings" else self.session.options)
        if self._awaits_verdict and not view.is_busy:
            self._awaits_verdict = False
            self.matrix.show_the_worst(view.analysis)
        self._arrange()
        self._tabs.update([(self._tab(name), f"show('{name}')") for name in PANES])
        self.tree_pane.update(view, self.selection)
        selection = self.selection  # folding may have changed the tree's row
        self.matrix.update(view, selection, self.session.cells_of(view.analysis, self.matrix.shown_layer))
        self.detail.update(view, selection)
        self.status_bar.update(view, self._status(selection))
        self.footer.offer(main_keys(view, self.session.options, self.pane))

    def on_list_pane_moved(self) -> None:
        if self.pane == "tree":
            self._subject_pane = "tree"
        self.redraw()

    def go_to(self, pane: PaneName) -> None:
        self.pane = pane
        self._subject_pane = self._subject_pane if pane in ("detail", "jobs") else pane
        self._focus_pane()

    def on_descendant_focus(self) -> None:
        self._follow(self.focused and self.focused.id)
        self.redraw_soon()

    @on(OptionList.OptionSelected)
    def action_read_on(self) -> None:
        if self.pane == "cliques":
            self.action_mark()
        elif self.pane == "findings" and isinstance(self.findings.subject, FoldedNotes):
            self.findings.shows_notes = not self.findings.shows_notes
            self.redraw()
        else:
            self.go_to("detail")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        view = self.session.view
        if action == "copy_remedy":
            return isinstance(self.selection.subject, Finding | Remedy)
        allowed = dict.fromkeys(("run", "watch", "options"), view.can_run)
        return (allowed | {"cancel": view.is_busy, "mark": self.pane in ("tree", "cliques")}).get(action, True)

    def action_step(self, step: int) -> None:
        self.go_to(PANES[(PANES.index(self.pane) + step) % len(PANES)])

    def action_show(self, pane: PaneName) -> None:
        self.go_to(pane)

    def action_visit(self, pane: PaneName) -> None:
        self.go_to("matrix" if self._subject_pane == pane else pane)

    def action_layer(self) -> None:
        self.matrix.next_layer()
        self.redraw()

    def action_mark(self) -> None:
        row = self.tree_pane.row
        if self.pane == "cliques":
            self.marks = frozenset(self.selection.gpus)
            self.go_to("matrix")
        elif row:
            gpus = frozenset(self._gpus_below(row.entry))
            self._subject_pane = "tree"
            self.marks = self.marks - gpus if gpus <= self.marks else self.marks | gpus
        if marks := sorted(self.marks):
            self.matrix.select((marks[0], marks[1] if len(marks) > 1 else HOST))
        self.redraw()

    def action_clear(self) -> None:
        if self._subject_pane in ("findings", "cliques"):
            self.go_to("matrix")
        else:
            self.marks = frozenset()
            self.redraw()

    def action_run(self, name: str) -> None:
        session = self.session
        try:
            task = getattr(Tasks(session.view, self.selection, session.options), name)()
            if isinstance(task, RunJobs) and not session.has_jobs_for(task):
                raise CannotRunError("Nothing to run: no GPU is visible, or none of the routes chosen with o applies.")
        except CannotRunError as error:
            exports.tell(self.app, str(error))
            return
        if isinstance(task, RunJobs) and self.matrix.shown_layer in ("path", "permitted") and name not in _OF_TOOLS:
            self.matrix.shown_layer = "GB/s"
        session.submit(task)
        self._awaits_verdict = name in ("verify_all", "everything")
        if name in _OF_TOOLS:
            self.go_to("jobs")
        elif self.pane == "tree" and self._subject_pane == "matrix":  # the first screen of a narrow terminal
            self.go_to("matrix")

    def action_cancel(self) -> None:
        self.session.cancel()

    def action_options(self) -> None:
        from p2ptui.ui.dialogs.options import OptionsDialog

        def adopt(options: Options | None) -> None:
            self.session.options = options or self.session.options

        self.app.push_screen(OptionsDialog(self.session.options), adopt)

    def action_watch(self) -> None:
        from p2ptui.ui.screens.watch import WatchScreen

        self.app.push_screen(WatchScreen(self.session))

    def action_pick(self) -> None:
        from p2ptui.ui.dialogs.pick import PickDialog

        self.app.push_screen(PickDialog(self.session.view.analysis, len(self.selection.gpus) or 2), self._copy)

    def action_advise(self) -> None:
        from p2ptui.ui.dialogs.advice import AdviceDialog

        self.app.push_screen(AdviceDialog(self.session.view.analysis, self.selection.gpus or None), self._copy)

    def action_history(self) -> None:
        from p2ptui.ui.dialogs.history import HistoryDialog

        self.app.push_screen(HistoryDialog(self.session.kept_checks))

    def action_copy_remedy(self, number: int) -> None:
        commands = [remedy.command for remedy in self.findings.remedies]
        if command := next(filter(None, commands[number - 1 : number] if number else commands), None):
            self._copy(command)
        else:
            exports.tell(self.app, f"Remedy {number} has no command." if number else "No remedy here has a command.")

    def action_save(self, form: exports.Form) -> None:
        exports.save(self.app, self.session.view.snapshot, form)

    def _copy(self, text: str | None) -> None:
        exports.copy(self.app, text)

    def _follow(self, name: object) -> None:
        """Go to the named pane, which the mouse has chosen, unless it is already the current one."""
        if pane := next((pane for pane in PANES if pane == name != self.pane), None):
            self.go_to(pane)

    def _arrange(self) -> None:
        gpus = len(self.session.view.analysis.gpus)
        layout = layout_for(self.app.size, len(self.headline.lines) or 1, self.pane, gpus)
        for kind in ("narrow", "wide", "huge"):
            self.set_class(kind == layout.kind, kind)
        for name, pane in self._panes.items():
            pane.display = name in layout.shown
        self._left.styles.width = layout.left_columns or "100%"
        self._left.display = not layout.shown.isdisjoint(("tree", "findings", "cliques"))
        self._lower.display = not layout.shown.isdisjoint(("detail", "jobs"))
        self._lower.set_class(layout.shown.issuperset(("detail", "jobs")), "both")
        self.tree_pane.room_rows = layout.tree_rows
        self.matrix.room_rows = layout.matrix_rows

    def _focus_pane(self) -> None:
        self._arrange()
        self.set_focus(self._panes[self.pane], scroll_visible=False)
        self.redraw()

    def _gpus_below(self, subject: Subject) -> tuple[int, ...]:
        tree = self.session.view.analysis.tree
        if isinstance(subject, Entry) and subject.node in tree.graph:
            return tuple(sorted(tree.gpus_below(subject.node)))
        return ()

    def _tab(self, name: PaneName) -> Line:
        return line(Span(f" {_TAB_NAMES[name]} ", "cursor" if name == self.pane else "dim"))

    def _status(self, selection: Selection) -> Line:
        view = self.session.view
        if not view.can_run:
            return line(Span(_SAVED_HAS_NO_JOBS, "dim"))
        targets, name = selection.targets()
        label = "Marked " if selection.marks and selection.marks == set(selection.gpus) else "Target "
        target = line(Span(label, "dim"), Span(name, "title"))
        if not view.requests:
            return (*target, *line(Span("   v verifies it" if targets.gpus else "", "dim")))
        last = view.requests[-1]
        before = (*target, *line(Span(f"   {last.task.name}  ", "dim")))
        outcome = outcome_span(last, view.snapshot.findings)
        return (*before, *line(Span(clipped(outcome.text, self.status_bar.columns - width_of(before)), outcome.role)))
