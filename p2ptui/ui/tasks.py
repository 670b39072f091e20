"""What each job key asks of the rig, given the selection."""

from collections.abc import Callable

from msgspec.structs import replace

from p2ptui.diagnosis.facts.not_run import untried_tests
from p2ptui.diagnosis.verdicts import why_refused
from p2ptui.jobs.plan import Options, Planner, Targets
from p2ptui.model.base import Record
from p2ptui.model.collectives import PYTORCH
from p2ptui.model.formatting import direction, gpu_names
from p2ptui.model.results import OWN_TOOL, Job
from p2ptui.rig.runs.requests import ChangeAccess, RunJobs, Task
from p2ptui.rig.view import RigView
from p2ptui.ui.selection import Selection

_TOOLS = {"nccl": OWN_TOOL, "torch": PYTORCH}


class CannotRunError(Exception):
    """A key's job cannot run on this selection. The message tells the user what to choose first."""


class Tasks(Record, frozen=True):
    view: RigView
    selection: Selection
    options: Options

    def verify(self) -> Task:
        return self._on_target("verify", Planner.verify)

    def verify_all(self) -> Task:
        return RunJobs("verify all", Planner.verify, self.options, is_a_check=True)

    def everything(self) -> Task:
        """What `check --all` runs. If that would only add to the tests so far, it runs just what is missing."""
        lacking = untried_tests(self.view.snapshot)
        is_whole = not lacking or self.view.has_links_to_test
        tools = tuple(tool for test, tool in _TOOLS.items() if is_whole or test in lacking)
        plan = Planner.everything if is_whole else Planner.together if "together" in lacking else _no_jobs
        options = replace(self.options.in_full, optional_tools=tools)
        return RunJobs("all tests", plan, options, tools=tools, is_a_check=True)

    def soak(self) -> Task:
        return self._on_target("soak", Planner.soak)

    def copy(self) -> Task:
        src, dst = self.selection.cell
        if self.selection.gpus or self.selection.branch or not self.selection.targets()[0].pairs:
            return self._on_target("copy", Planner.copy)
        return RunJobs(f"copy {direction(src, dst)}", Planner.copy, self.options, Targets(((int(src), int(dst)),)))

    def together(self) -> Task:
        gpus = self._several_gpus("Running together")
        return RunJobs("together", Planner.together, self.options, Targets.among(gpus))

    def nccl(self) -> Task:
        return self._with_a_process_each("NCCL", OWN_TOOL)

    def pytorch(self) -> Task:
        return self._with_a_process_each("PyTorch", PYTORCH)

    def access(self) -> Task:
        return self._access(both_ways=True)

    def one_way_access(self) -> Task:
        return self._access(both_ways=False)

    def _on_target(self, verb: str, plan: Callable[[Planner], list[Job]]) -> Task:
        targets, name = self.selection.targets()
        if not targets.gpus:
            raise CannotRunError("There is no GPU to test here: move the cursor to one, or to a branch with some.")
        return RunJobs(f"{verb} {name}", plan, self.options, targets)

    def _with_a_process_each(self, name: str, tool: str) -> Task:
        gpus = self._several_gpus(name)
        return RunJobs(f"{name} on {gpu_names(gpus)}", _no_jobs, self.options, Targets.among(gpus), (tool,))

    def _several_gpus(self, what: str) -> tuple[int, ...]:
        gpus = self.selection.gpus or tuple(self.view.snapshot.visible_gpus)
        if len(gpus) < 2:
            raise CannotRunError(f"{what} takes at least two GPUs: mark another, or clear the marks with Esc.")
        return gpus

    def _access(self, both_ways: bool) -> Task:
        (targets, name), (src, dst), analysis = self.selection.targets(), self.selection.cell, self.view.analysis
        if not targets.pairs or (not both_ways and len(targets.pairs) > 1):
            raise CannotRunError("Peer access joins two GPUs: put the cursor on a pair first.")
        allowed = [pair for pair in targets.pairs if analysis.pair(*pair).permitted is not False]
        if not allowed:
            why = why_refused(analysis, analysis.pair(*targets.pairs[0]))
            raise CannotRunError(f"{why} Press v to measure the way through the host, or f for the cause.")
        directions = frozenset(ends for a, b in allowed for ends in ((a, b), (b, a)))
        if not both_ways and (src, dst) in directions:
            directions, name = frozenset({(int(src), int(dst))}), direction(src, dst)
        return ChangeAccess(f"peer access {name}", directions, on=not directions <= self.view.access)


def _no_jobs(_planner: Planner) -> list[Job]:
    return []
