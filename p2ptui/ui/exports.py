"""Saving and copying. Both reach the disk, so both run in thread workers."""

import threading
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeAlias

from textual.app import App

from p2ptui.diagnosis.analysis import analyse
from p2ptui.model.errors import P2ptuiError
from p2ptui.model.formatting import printable
from p2ptui.model.snapshot import Snapshot, encode, stamped
from p2ptui.report.documents.files import fresh_path, write_atomically
from p2ptui.rig.runs.journal import state_folder

Form: TypeAlias = Literal["snapshot", "markdown", "ticket"]

_SUFFIXES: dict[Form, str] = {"snapshot": ".json", "markdown": ".md", "ticket": ".txt"}
_one_at_a_time = threading.Lock()  # or two quick saves could choose the same name


def tell(app: App[Any], text: str) -> None:
    app.notify(printable(text), markup=False)


def save(app: App[Any], snapshot: Snapshot, form: Form) -> None:
    app.run_worker(partial(_save, app, stamped(snapshot), form), group="exports", thread=True)


def copy(app: App[Any], text: str | None) -> None:
    """Send text to the clipboard, and to a file too: terminals do not confirm OSC 52, and tmux often ignores it."""
    if text is not None:
        app.copy_to_clipboard(printable(text))
        app.run_worker(partial(_keep_copy, app, printable(text)), group="exports", thread=True)


def _save(app: App[Any], snapshot: Snapshot, form: Form) -> None:
    from p2ptui.report.documents.markdown import markdown
    from p2ptui.report.documents.redact import redact
    from p2ptui.report.documents.ticket import ticket

    if form == "snapshot":
        text = encode(snapshot) + "\n"
    else:
        snapshot = redact(snapshot, keeps_cards=form == "ticket")
        text = (ticket if form == "ticket" else markdown)(analyse(snapshot))
        app.call_later(app.copy_to_clipboard, text)
    try:
        with _one_at_a_time:
            path = fresh_path(snapshot, _SUFFIXES[form])
            write_atomically(path, text)
    except P2ptuiError as error:
        app.notify(printable(str(error)), severity="error", markup=False)
    else:
        tell(app, f"Saved {path}" if form == "snapshot" else f"Saved {path}, and sent it to the clipboard.")


def _keep_copy(app: App[Any], text: str) -> None:
    path, also = state_folder() / "copied.txt", ""
    with _one_at_a_time, suppress(OSError, P2ptuiError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text + "\n")
        also = f", and saved as {path}"
    tell(app, f"Sent to the clipboard{also}.")
