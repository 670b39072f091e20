"""The pair matrix, with a cursor on one cell."""

from collections.abc import Collection

from textual.geometry import Region
from textual.message import Message

from p2ptui.diagnosis.facts import Facts
from p2ptui.jobs.protocol import Access
from p2ptui.model.base import HOST
from p2ptui.report.lines import Line, wrapped
from p2ptui.report.matrix import LAYERS, LEGENDS, Cell, Layer, MatrixView
from p2ptui.ui.canvas import Canvas


class MatrixPane(Canvas):
    class Moved(Message):
        """The cursor is on another cell."""

    def __init__(self) -> None:
        super().__init__("matrix", "Pairs")
        self.cursor: Cell = (HOST, HOST)
        self.shown_layer: Layer = "path"
        self._key: tuple[object, ...] = ()
        self._view: MatrixView | None = None
        self._legend: list[Line] = []

    def next_layer(self) -> None:
        self.shown_layer = LAYERS[(LAYERS.index(self.shown_layer) + 1) % len(LAYERS)]

    def update(self, facts: Facts, access: Access, roles: dict[Cell, str], hint: str | None) -> None:
        key = facts, self.shown_layer, self.columns, access, hint
        if key != self._key:
            self._key, self._view = key, MatrixView(facts, self.shown_layer, self.columns + 1, access)
            legend = LEGENDS[self.shown_layer] + (" · ● peer access on" if access else "")
            self._legend = wrapped(legend, self.columns, "dim") + (wrapped(hint, self.columns, "key") if hint else [])
        assert self._view
        ends = self._view.ends
        if self.cursor == (HOST, HOST) and len(ends) > 1:
            self.cursor = ends[0], ends[1]
        self.set_title(f"Pairs · {self.shown_layer} · row → column")
        self.show([*self._view.lines({**roles, self.cursor: "cursor"}), *self._legend])

    def action_move(self, across: int, down: int) -> None:
        if self._view:
            ends = self._view.ends
            row, column = (
                ends[max(min(ends.index(end) + step, len(ends) - 1), 0)]
                for end, step in zip(self.cursor, (down, across), strict=True)
            )
            self.select((row, column))

    def select(self, cell: Cell) -> None:
        if self._view and cell not in ((HOST, HOST), self.cursor):
            self.cursor = cell
            x, y, width = self._view.position(*cell)
            first_row, first_column = (end == self._view.ends[0] for end in cell)
            left, top = 0 if first_column else x, 0 if first_row else y
            self.reveal(Region(left, top, x + width - left, y + 1 - top))
            self.post_message(self.Moved())

    def clicked(self, column: int, row: int) -> None:
        ends = self._view.ends if self._view else []
        for cell in ((src, dst) for src in ends for dst in ends):
            assert self._view
            x, y, width = self._view.position(*cell)
            if y == row and x <= column < x + width:
                self.select(cell)


def both_directions(pairs: Collection[tuple[int, int]], role: str) -> dict[Cell, str]:
    return {cell: role for a, b in pairs for cell in ((a, b), (b, a))}
