"""What the user has chosen on the main screen, and what that lights up."""

from itertools import combinations
from typing import TypeAlias

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.jobs.plan import Targets
from p2ptui.model.base import HOST, Endpoint, Record
from p2ptui.model.collectives import AllReduce
from p2ptui.model.findings import Finding, Remedy
from p2ptui.model.formatting import counted, gpu_names
from p2ptui.report.views.detail import title
from p2ptui.report.views.matrix_cells import Cell
from p2ptui.report.views.node_names import NVLINK_NODE
from p2ptui.report.views.tree_outline import Entry
from p2ptui.rig.view import RigView
from p2ptui.topology.graph import HOST_NODE


class ChosenClique(Record, frozen=True):
    gpus: tuple[int, ...]


class FoldedNotes(Record, frozen=True):
    notes: tuple[Finding, ...]


FindingsRow: TypeAlias = Finding | FoldedNotes | Remedy  # the remedy asks for more of the host's output
Subject: TypeAlias = Cell | Entry | FindingsRow | ChosenClique | None


class Selection(Record, frozen=True):
    cell: Cell
    marks: frozenset[int]
    subject: Subject  # what the detail pane describes: whatever had the cursor last
    branch: tuple[int, ...] = ()  # the GPUs at or below the tree's cursor, while that is the subject

    @property
    def gpus(self) -> tuple[int, ...]:
        """The marked GPUs, or those of the clique under the cursor."""
        return self.subject.gpus if isinstance(self.subject, ChosenClique) else tuple(sorted(self.marks))

    def targets(self) -> tuple[Targets, str]:
        """What a job key acts on, and its name. Marks win over a cursor, be it the tree's or the matrix's."""
        gpus = self.gpus or self.branch
        if isinstance(self.subject, Entry) and not gpus:
            return Targets(), "none"
        if len(gpus) > 2:
            pairs = tuple(combinations(gpus, 2))
            return Targets(pairs), f"{counted(len(pairs), 'pair')} among {gpu_names(gpus)}"
        cell = self.cell if not gpus else (gpus[0], gpus[1] if len(gpus) == 2 else HOST)
        return Targets.of([cell]), title(*cell)


class Highlight(Record, frozen=True):
    nodes: frozenset[str] = frozenset()
    ends: frozenset[Endpoint] = frozenset()  # rows and columns of the matrix
    cells: frozenset[Cell] = frozenset()
    is_blame: bool = False


def chosen(analysis: Analysis, selection: Selection) -> Highlight:
    subject, tree = selection.subject, analysis.tree
    if isinstance(subject, Finding):
        cells: set[Cell] = {cell for a, b in subject.pairs for cell in ((a, b), (b, a))}
        nodes = subject.bus_ids or map(tree.node_of, subject.gpus)
        return Highlight(frozenset(nodes), frozenset(subject.gpus), frozenset(cells), subject.severity != "info")
    if gpus := selection.gpus:
        among: frozenset[Cell] = frozenset((a, b) for a in gpus for b in gpus if len(gpus) > 1)
        return Highlight(frozenset(map(tree.node_of, gpus)), frozenset(gpus), among)
    if isinstance(subject, Entry):
        return Highlight(ends=frozenset(selection.branch))
    return Highlight(frozenset(_path(analysis, *selection.cell)), frozenset(selection.cell))


def running(view: RigView) -> Highlight:
    """The paths of the job that is running."""
    if view.activity is None:
        return Highlight()
    job, analysis = view.activity.job, view.analysis
    if isinstance(job, AllReduce):
        return Highlight(frozenset(map(analysis.tree.node_of, job.gpus)), frozenset(job.gpus))
    legs: set[Cell] = set()
    for flow in job.flows:
        is_via_host = not flow.is_p2p and flow.src != flow.dst
        legs.update([(gpu, HOST) for gpu in flow.gpus] if is_via_host else [(flow.src, flow.dst)])
    nodes = {node for ends in legs for node in _path(analysis, *ends)}
    return Highlight(frozenset(nodes), cells=frozenset((flow.src, flow.dst) for flow in job.flows))


def _path(analysis: Analysis, a: Endpoint, b: Endpoint) -> list[str]:
    gpus = [end for end in (a, b) if isinstance(end, int) and end in analysis.gpus]
    nodes = [analysis.tree.node_of(gpu) for gpu in gpus]
    if len(set(gpus)) == 2 and analysis.pair(*gpus).nvlinks:
        return [*nodes, NVLINK_NODE]
    return analysis.tree.nodes_between(nodes[0], nodes[1] if len(nodes) == 2 else HOST_NODE) if nodes else []
