"""Start the interface, and leave a summary in the scrollback."""

import os
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

from p2ptui.cli import terminal
from p2ptui.cli.machines import open_rig
from p2ptui.model.errors import EXIT_OK, EXIT_UNDONE, UnavailableError


def can_start(args: Namespace) -> bool:
    if not terminal.is_terminal(sys.stdout):
        return False
    reads_stdin = "-" in (*args.files, *(args.evidence or ()))
    return os.access("/dev/tty", os.R_OK) if reads_stdin else terminal.is_terminal(sys.stdin)


def run(args: Namespace) -> int:
    # The driver takes a while to answer, and Textual to load, so they do it side by side.
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(open_rig, args)
        from p2ptui.report.summary import parting_lines
        from p2ptui.ui.app import P2ptuiApp
        from p2ptui.ui.terminals import tolerate_stray_bytes

        rig, problem = None, None
        try:
            rig = opening.result()
        except UnavailableError as error:
            problem = str(error)
    if not sys.stdin.isatty():
        os.dup2(os.open("/dev/tty", os.O_RDONLY), 0)  # the pipe has been read, and keys come from the terminal
    tolerate_stray_bytes()
    sys.setswitchinterval(0.001)  # keys come first while another thread analyses results
    app = P2ptuiApp(rig, problem, args.interval, terminal.ascii_only(args))
    app.run()
    if app.session is None:
        terminal.tell(f"p2ptui: {problem}")
        return EXIT_UNDONE
    app.session.close()
    terminal.show(parting_lines(app.session.rig.state.facts().snapshot), args)
    return app.return_code or EXIT_OK
