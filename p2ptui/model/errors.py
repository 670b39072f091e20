"""Failures that reach the user as a message and an exit code."""

EXIT_OK = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_UNDONE = 3


class P2ptuiError(Exception):
    exit_code = EXIT_BAD_INPUT


class InputError(P2ptuiError):
    """An argument or a file cannot be used."""


class UnavailableError(P2ptuiError):
    """This host lacks something that the work needs, such as a driver."""

    exit_code = EXIT_UNDONE
