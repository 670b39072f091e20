"""Which panes of the main screen are in view at a given size, and how much room the matrix gets."""

from typing import Literal, TypeAlias

from textual.geometry import Size

from p2ptui.model.base import Record
from p2ptui.report.views.matrix import least_columns

PaneName: TypeAlias = Literal["tree", "matrix", "detail", "jobs", "findings", "cliques"]
PANES: tuple[PaneName, ...] = ("tree", "matrix", "detail", "jobs", "findings", "cliques")

_NARROW_COLUMNS, _HUGE_COLUMNS = 110, 170
_NARROWEST_TREE, _TREE_WITH_USAGE, _WIDEST_TREE = 40, 68, 84
_NARROWEST_DETAIL = 52
_BELOW_WHEN_NARROW: dict[PaneName, PaneName] = {
    "tree": "detail",
    "matrix": "detail",
    "findings": "detail",
    "cliques": "matrix",
}
_BAR_ROWS = 3  # title, status and footer
_LEAST_DETAIL_ROWS, _GOOD_DETAIL_ROWS, _JOBS_ROWS = 3, 14, 7


class Layout(Record, frozen=True):
    kind: Literal["narrow", "wide", "huge"]
    shown: frozenset[PaneName]
    matrix_rows: int
    left_columns: int | None = None  # None for the whole width
    tree_rows: int | None = None  # the most that the tree may take. None where it has a side to itself


def is_narrow(size: Size) -> bool:
    """Whether the panes must take turns, as tabs."""
    return size.width < _NARROW_COLUMNS


def layout_for(size: Size, headline_rows: int, focus: PaneName, gpus: int) -> Layout:
    rows = size.height - _BAR_ROWS - headline_rows
    least_matrix_rows = gpus + 5  # with its header, the host, a socket boundary and the legend
    if is_narrow(size):
        rows -= 1  # the tabs
        shown = focus, _BELOW_WHEN_NARROW.get(focus, focus)
        if focus == "matrix" and rows < least_matrix_rows - 2 + _LEAST_DETAIL_ROWS:
            return Layout("narrow", frozenset(("matrix",)), max(rows, 2))  # the whole matrix comes first
        room = rows - 4 if focus == "cliques" else min(rows - _LEAST_DETAIL_ROWS, max(least_matrix_rows, rows // 2))
        return Layout("narrow", frozenset(shown), max(room, 2), tree_rows=max(rows - _LEAST_DETAIL_ROWS, 2))
    left_columns = _tree_columns(size.width, gpus)
    rows -= 2  # the matrix's border
    if size.width >= _HUGE_COLUMNS:
        room = min(rows - _LEAST_DETAIL_ROWS - 2, max(least_matrix_rows, rows - _GOOD_DETAIL_ROWS - 6))
        return Layout("huge", frozenset(PANES), max(room, 2), left_columns)
    has_room_for_jobs = rows - least_matrix_rows >= _GOOD_DETAIL_ROWS + _JOBS_ROWS
    hidden: set[PaneName] = set() if has_room_for_jobs else {"detail" if focus == "jobs" else "jobs"}
    spare = rows - _GOOD_DETAIL_ROWS - _JOBS_ROWS * has_room_for_jobs
    room = min(rows - _LEAST_DETAIL_ROWS - 2, max(least_matrix_rows, spare))
    return Layout("wide", frozenset(PANES) - hidden, max(room, 2), left_columns)


def _tree_columns(width: int, gpus: int) -> int:
    """The left side's width: nearly half, or more if that shows the GPUs' usage, but never at the matrix's cost."""
    wanted = max(width * 46 // 100, min(_TREE_WITH_USAGE, width - _NARROWEST_DETAIL))
    return max(min(wanted, _WIDEST_TREE, width - least_columns(gpus) - 2), _NARROWEST_TREE)
