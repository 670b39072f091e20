"""The start screen of a host with no GPU: choose a simulated machine, or paste a real one's output."""

from typing import ClassVar

from rich.text import Text
from textual import events, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from p2ptui.model.base import Record
from p2ptui.model.errors import InputError
from p2ptui.model.formatting import printable
from p2ptui.report.compare.pastes import with_context
from p2ptui.rig.rig import Rig, open_demo
from p2ptui.sources.demo import scenario
from p2ptui.ui.dialogs.dialog import Dialog
from p2ptui.ui.panes.choices import Choices

_INVITATION = "Paste output here (nvidia-smi, lspci, a job's log), or try a SIMULATED machine:"


class ChosenMachine(Record, frozen=True):
    rig: Rig
    pastes: tuple[str, ...] = ()  # the texts that it was read from, to which a later paste is added


class StartScreen(Dialog[ChosenMachine | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "close(None)")]

    def __init__(self, why: str | None = None, pastes: tuple[str, ...] = ()) -> None:
        """`why` is the reason that there is no real GPU to show, and `pastes` are texts to open at once."""
        super().__init__()
        self._why, self._pastes, self._list = why, pastes, Choices("demo-list")
        self._remark = Label(f"No GPU to show: {why}.", id="no-gpu", markup=False)
        self._remark.display = why is not None

    def compose(self) -> ComposeResult:
        with Vertical(id="demos") as frame:
            frame.border_title = "Open a machine"
            frame.border_subtitle = "Enter opens · " + ("q quits" if self._why else "Esc closes")
            yield from (self._remark, Label(_INVITATION, id="invitation"), self._list)

    def on_mount(self) -> None:
        indent = max(map(len, scenario.names())) + 1
        for question, demos in scenario.by_question().items():
            self._list.add_option(Option(question, disabled=True))
            for name, demo in demos.items():
                self._list.add_option(Option(Text.assemble((f" {name:<{indent}}", "bold"), demo.summary), name))
        self._list.action_first()
        if self._pastes:
            self._open(self._pastes)

    def on_option_list_option_selected(self, chosen: OptionList.OptionSelected) -> None:
        self.close(ChosenMachine(open_demo(str(chosen.option.id))))

    def on_paste(self, paste: events.Paste) -> None:
        paste.stop()
        self._open((paste.text,))

    def _open(self, pastes: tuple[str, ...]) -> None:
        self._say("Reading…")
        self._read(pastes)

    @work(thread=True)
    def _read(self, pastes: tuple[str, ...]) -> None:
        from p2ptui.sources.saved.reader import paste_in
        from p2ptui.sources.saved.text.document import Document

        try:
            numbered = enumerate(pastes, 1)
            paste = paste_in([Document(f"paste {number}", text.encode(errors="replace")) for number, text in numbered])
        except InputError as error:
            self.app.call_from_thread(self._say, str(error))
        else:
            rig = Rig(with_context(paste.latest, paste.before, paste.others))
            self.app.call_from_thread(self.close, ChosenMachine(rig, pastes))

    def _say(self, text: str) -> None:
        self._remark.update("\n".join(map(printable, text.splitlines())))
        self._remark.display = True
