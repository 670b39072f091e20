"""The application: it owns the session, and the keys that work everywhere."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App, SystemCommand
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.driver import Driver
from textual.events import Event, Key, Paste
from textual.filter import LineFilter
from textual.message import Message
from textual.screen import Screen
from textual.worker import WorkerFailed

from p2ptui.report.summary import badged, interruption_text
from p2ptui.rig.error_log import log_exception
from p2ptui.rig.rig import Rig
from p2ptui.rig.runs.consent import Question
from p2ptui.ui.dialogs.help import help_lines
from p2ptui.ui.dialogs.page import Page, message
from p2ptui.ui.exports import tell
from p2ptui.ui.keys import APP_KEYS, MAIN_KEYS, WATCH_KEYS, WAY_OUT, key_name
from p2ptui.ui.quirks import AsciiFilter, GuardedPalette, leave_on_signals, pages_an_unready_palette
from p2ptui.ui.screens.main import MainScreen
from p2ptui.ui.session import Session

DEMO_PACE_S = 0.002


class MachineOpened(Message):
    """A simulated or pasted machine is ready to be shown."""

    def __init__(self, rig: Rig) -> None:
        super().__init__()
        self.rig = rig


class P2ptuiApp(App[None]):
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [*APP_KEYS, Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(
        self,
        rig: Rig | None,
        problem: str | None = None,
        interval_s: float = 1.0,
        ascii_only: bool = False,
        pace_s: float = DEMO_PACE_S,
        python: Path | None = None,
    ) -> None:
        """With no rig, `problem` says why, and the simulated machines are offered."""
        self._own_filters = [AsciiFilter()] if ascii_only else []
        # Without this, Textual turns the terminal's own colours into black on black under NO_COLOR.
        super().__init__(ansi_color="NO_COLOR" in os.environ or None)
        self.rig, self._problem = rig, problem
        self._interval_s, self._pace_s, self._python = interval_s, pace_s, python
        self.session: Session | None = None
        self.crash: str | None = None
        self._pastes: tuple[str, ...] = ()  # of which the machine in view was made
        self._asked: Question | None = None
        self._starts_on_watch, self._duration_s = False, 0.0
        self._heard: set[object] = set()  # the problems that have rung the bell
        self.animation_level = "none"
        few_colours = self.no_color or self.console.color_system == "standard"
        if few_colours and "TEXTUAL_THEME" not in os.environ:
            self.theme = "ansi-dark"
        if rig:  # now, so that the first frame is the whole screen and no early key is lost
            rig.start(interval_s, pace_s)

    def start_on_the_watch(self, duration_s: float | None = None) -> None:
        self._starts_on_watch, self._duration_s = True, duration_s or 0.0

    def get_driver_class(self) -> type[Driver]:
        if sys.platform != "linux":
            return super().get_driver_class()
        from p2ptui.ui.guarded_driver import GuardedDriver

        return GuardedDriver

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._own_filters]

    async def on_mount(self) -> None:
        if not self.is_headless:
            leave_on_signals(self._interrupt_jobs, self.exit)
        self.theme_changed_signal.subscribe(self, lambda _: self.on_view_changed())
        if self._duration_s:
            self.set_timer(self._duration_s, self.exit)
        if self.rig:
            await self._show(self.rig)
        else:
            self.action_demos()

    def on_unmount(self) -> None:
        if self.session:
            self.session.close()

    async def on_event(self, event: Event) -> None:
        # Keys that follow q in one burst arrive when the screens have gone, and Textual would raise.
        if not isinstance(event, Key) or (self.screen_stack and not pages_an_unready_palette(event, self.screen)):
            await super().on_event(event)

    async def on_machine_opened(self, opened: MachineOpened) -> None:
        if self.session:
            self.run_worker(self.session.close, group="closing", thread=True)
        while len(self.screen_stack) > 1:
            super().pop_screen()  # with no wait, in which a key could open a dialog below the new screen
        await self._show(opened.rig)

    def on_view_changed(self) -> None:
        if self.session is None or not self.is_running or not self.screen_stack:
            return
        self.session.refresh()
        question = self.session.view.question
        if question and question is not self._asked:
            self._ask(self.session, question)
        problems: set[object] = {event.key for event in self.session.view.snapshot.events if event.is_problem}
        if problems - self._heard:
            self.bell()
        self._heard = problems
        # Only the topmost screen that shows the view is redrawn. One below it catches up when it is resumed.
        screen = next((screen for screen in reversed(self.screen_stack) if hasattr(screen, "redraw")), None)
        if screen and screen.is_mounted:
            screen.redraw()

    def pop_screen(self) -> AwaitComplete:
        """Close the top screen, but never the main one: keys in a burst can close the command palette twice."""
        is_at_the_bottom = len(self.screen_stack) <= 1 or isinstance(self.screen, MainScreen)
        return AwaitComplete() if is_at_the_bottom else super().pop_screen()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        # A stray key must not throw away a real machine's session.
        view = self.session and self.session.view
        return action != "demos" or not view or not view.can_run or view.snapshot.source == "simulated"

    def on_paste(self, paste: Paste) -> None:
        if not isinstance(self.screen, MainScreen):
            return
        # People paste one command's output after another, so a paste never takes the place of real evidence.
        if not self.check_action("demos", ()):
            tell(self, "This screen shows the live host. To read pasted output, save it and run p2ptui open FILE.")
        elif self._pastes or self.screen.session.view.can_run:
            self.action_demos((*self._pastes, paste.text))
        else:
            tell(self, "To add that, save it and run p2ptui open with all the files. To see it alone, press d first.")

    def action_demos(self, pastes: tuple[str, ...] = ()) -> None:
        from p2ptui.ui.dialogs.start import ChosenMachine, StartScreen

        def chosen(machine: ChosenMachine | None) -> None:
            if machine:
                self._pastes = machine.pastes
                if len(machine.pastes) > 1:
                    tell(self, "Added to what you pasted before. To start afresh, press d and then paste.")
                self.run_worker(partial(self._start, machine.rig), group="demo", thread=True)
            elif self.session is None:
                self.exit()

        self.push_screen(StartScreen(None if self.session else self._problem, pastes), chosen)

    def action_command_palette(self) -> None:
        if not isinstance(self.screen, GuardedPalette):
            self.push_screen(GuardedPalette(id="--command-palette"))

    def action_help(self) -> None:
        groups = (("Main screen", MAIN_KEYS), ("Watch", WATCH_KEYS), ("Everywhere", (*APP_KEYS, *WAY_OUT)))
        title = badged(self.session.view.snapshot, "Keys and symbols") if self.session else "Keys and symbols"
        self.push_screen(Page(title, partial(help_lines, groups)))

    def action_manual(self) -> None:
        from p2ptui.ui.dialogs.manual import Manual

        self.push_screen(Manual())

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        described = {
            active.binding.action: active for active in screen.active_bindings.values() if active.binding.tooltip
        }
        for node, binding, enabled, _ in described.values():
            if enabled and binding.description:
                run = partial(self.run_action, binding.action, node)
                yield SystemCommand(f"{binding.description.capitalize()} ({key_name(binding)})", binding.tooltip, run)
        yield SystemCommand("Theme", "Choose a dark or light theme", self.action_change_theme)

    def _handle_exception(self, error: Exception) -> None:
        # Textual has no public hook for this. It goes on to print the traceback and exit.
        self.crash = log_exception("running the interface", error.error if isinstance(error, WorkerFailed) else error)
        super()._handle_exception(error)

    def _interrupt_jobs(self) -> None:
        if self.rig:
            self.rig.cancel_all()

    def _start(self, rig: Rig) -> None:
        rig.start(self._interval_s, self._pace_s)
        self.post_message(MachineOpened(rig))

    async def _show(self, rig: Rig) -> None:
        self.rig, self.session = rig, Session(rig, self.post_message, self._python)
        self.run_worker(self.session.follow, group="session", thread=True)
        self._heard = {event.key for event in self.session.view.snapshot.events}
        await self.push_screen(main := MainScreen(self.session))
        if self._starts_on_watch:
            main.action_watch()
        if interruption := self.session.view.snapshot.interruption:
            await self.push_screen(message("The last run did not finish", interruption_text(interruption)))

    def _ask(self, session: Session, question: Question) -> None:
        self._asked = question
        title = badged(session.view.snapshot, question.title)
        dialog = message(title, *question.causes, f"{question.risk} Go on?", is_question=True)
        self.push_screen(dialog, lambda agreed: session.answer(question, "go-on" if agreed else "decline"))
