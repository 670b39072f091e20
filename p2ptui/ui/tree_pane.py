"""The PCIe tree, with a cursor on its GPUs and a lit path."""

from collections.abc import Collection

from textual.geometry import Region

from p2ptui.diagnosis.facts import Facts
from p2ptui.report.lines import Line, Span, with_role
from p2ptui.report.tree import Row, TreeView
from p2ptui.ui.list_pane import ListPane


class TreePane(ListPane):
    def __init__(self) -> None:
        super().__init__("tree", "PCIe tree")
        self._key: tuple[object, ...] = ()
        self._tree_rows: list[Row] = []
        self.lit_rows: set[int] = set()
        self._lit_role = ""

    @property
    def gpu(self) -> int | None:
        gpus = [row.gpu for row in self._tree_rows if row.gpu is not None]
        return gpus[self.position] if gpus else None

    def update(
        self, facts: Facts, marks: Collection[int], bus_ids: Collection[str], gpus: Collection[int], blame: bool
    ) -> None:
        key = facts, self.columns, frozenset(marks)
        if key != self._key:
            self._key, self._tree_rows = key, TreeView(facts, self.columns - 2, marks).rows()
        rows = self._tree_rows
        lit = {number for number, row in enumerate(rows) if row.gpu in gpus or not row.bus_ids.isdisjoint(bus_ids)}
        is_new = lit != self.lit_rows
        self.lit_rows, self._lit_role = lit, "blamed" if blame else ""
        self.set_rows([row.spans for row in rows], [number for number, row in enumerate(rows) if row.gpu is not None])
        if blame and is_new and lit:
            self.reveal(Region(0, min(lit), 1, min(max(lit) - min(lit) + 1, self.size.height)))

    def cursor_line(self, spans: Line) -> Line:
        row = next(number for number, row in enumerate(self._tree_rows) if row.gpu == self.gpu)
        gutter, *rest = self.plain_line(row, spans)
        return (
            (Span("▸" + gutter.text[1:], "key"), *with_role(tuple(rest), "lit")) if self.has_focus else (gutter, *rest)
        )

    def plain_line(self, row: int, spans: Line) -> Line:
        if row not in self.lit_rows:
            return (Span("  "), *spans)
        # Only the gutter and the name light up: repainting whole rows on every key is slow over SSH.
        if self._lit_role:
            return (Span(" ▌", "bad"), *with_role(spans, self._lit_role))
        return (Span(" ▌", "accent"), *(Span(s.text, "title accent") if s.role == "title" else s for s in spans))
