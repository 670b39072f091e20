"""All that the interface may know of a rig, at one moment."""

from collections.abc import Mapping

from msgspec import field

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.jobs.protocol import Access
from p2ptui.model.base import Record
from p2ptui.model.samples import Usage
from p2ptui.model.snapshot import Snapshot
from p2ptui.rig.runs.consent import Question
from p2ptui.rig.runs.progress import Activity
from p2ptui.rig.runs.requests import RequestView, RunJobs
from p2ptui.rig.watch.watch import RecentTraffic, WatchView


class RigView(Record, frozen=True):
    analysis: Analysis
    can_run: bool
    requests: tuple[RequestView, ...] = ()
    question: Question | None = None
    access: Access = frozenset()
    stale_s: float | None = None  # the age of the last link sample, if it is overdue
    traffic: RecentTraffic = field(default_factory=dict)
    usages: Mapping[int, Usage] = field(default_factory=dict)
    watch: WatchView | None = None  # only while the links are watched closely

    @property
    def snapshot(self) -> Snapshot:
        return self.analysis.snapshot

    @property
    def is_busy(self) -> bool:
        return any(request.is_open for request in self.requests)

    @property
    def is_testing(self) -> bool:
        return any(request.is_open and isinstance(request.task, RunJobs) for request in self.requests)

    @property
    def has_links_to_test(self) -> bool:
        return self.snapshot.status == "incomplete" or not self.analysis.is_fully_tested

    @property
    def activity(self) -> Activity | None:
        return next((request.activity for request in self.requests if request.stage == "running"), None)
