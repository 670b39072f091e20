"""Jobs and what came of them."""

from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import Literal, TypeAlias

from msgspec.structs import replace

from p2ptui import __version__
from p2ptui.model.base import HOST, MIB, Count, Endpoint, Figure, Record, Timestamp
from p2ptui.model.pci import LinkLoad
from p2ptui.model.routes import Route, describe

Mode: TypeAlias = Literal["alone", "both-ways", "together", "all-to-all", "soak"]
Verdict: TypeAlias = Literal["pass", "corrupt", "hang", "error", "skipped", "unchecked"]
Corruption: TypeAlias = Literal["untouched", "all-ones", "zeros", "stale", "displaced", "bit-flips", "garbage"]
SkipCause: TypeAlias = Literal[
    "refused",
    "busy",
    "hidden",
    "lost",
    "mig",
    "fabric-not-ready",
    "prohibited",
    "no-cuda",
    "start-failed",
    "access-failed",
    "worker-died",
    "needs-reset",
    "not-judged",
    "unsupported",
    "no-nccl",
    "no-torch",
]
Cell: TypeAlias = tuple[int, Endpoint]  # a pair, a host link as (GPU, "host"), or a GPU paired with itself
# How the payload crosses: by the sender's writes, or the receiver's reads.
HandoffWay: TypeAlias = Literal["writing", "reading"]

FAILURES: tuple[Verdict, ...] = ("corrupt", "hang", "error")
RULED_OUT: tuple[SkipCause, ...] = ("refused", "unsupported")
DEFAULT_SIZE_BYTES = 256 * MIB
QUICK_BYTES = 32 * MIB
DEFAULT_TIMEOUT_S = 10.0
OWN_TOOL = "p2ptui"
_LARGE_BYTES = 32 * MIB
MOST_PEERS = 8  # CUDA's limit for each GPU, unless there is an NVSwitch


class Flow(Record, frozen=True):
    """Data moving from `src` to `dst`. A flow to the host comes back too, so that the GPU can check it."""

    src: int
    dst: Endpoint
    route: Route

    @property
    def gpus(self) -> tuple[int, ...]:
        return (self.src,) if self.dst in (HOST, self.src) else (self.src, int(self.dst))

    @property
    def starter_first(self) -> tuple[int, int]:
        """The GPU that starts the transfer, and then the other one. Within one GPU they are the same."""
        source, destination = self.gpus[0], self.gpus[-1]
        return (source, destination) if describe(self.route).starter == "source" else (destination, source)

    @property
    def is_p2p(self) -> bool:
        return len(self.gpus) == 2 and describe(self.route).direct

    @property
    def uses_host_memory(self) -> bool:
        return self.dst == HOST or describe(self.route).method == "staging"

    @property
    def needs_partner(self) -> bool:
        """Whether it needs a second process. A hand-off within one GPU does not, since two would only take turns."""
        spec = describe(self.route)
        return spec.sharing is not None and (spec.method != "handoff" or len(self.gpus) == 2)

    @property
    def legs(self) -> tuple[tuple[Endpoint, Endpoint, Route], ...]:
        """The source, destination and route of each result that this flow gives."""
        if self.dst != HOST:
            return ((self.src, self.dst, self.route),)
        trip = describe(self.route).host_trip
        assert trip, f"{self.route} is not tested on host links"
        return (self.src, HOST, trip[0]), (HOST, self.src, trip[1])


class Scope(Record, frozen=True):
    """What a request for a soak, or for tests together, covered. Only that request lays out the same flows again."""

    gpus: tuple[int, ...]
    cells: tuple[Cell, ...] = ()  # none means every pair and host link of these GPUs
    routes: tuple[Route, ...] = ()  # none means all
    soak_s: Figure | None = None  # in all

    def renumbered(self, new_index: Mapping[int, int]) -> "Scope | None":
        """The same scope under new indices, or None if one of its GPUs has none."""
        if not all(end in new_index or end == HOST for end in chain(self.gpus, *self.cells)):
            return None
        cells = tuple((new_index[a], b if b == HOST else new_index[int(b)]) for a, b in self.cells)
        return replace(self, gpus=tuple(sorted(new_index[gpu] for gpu in self.gpus)), cells=cells)


class Job(Record, frozen=True):
    """Flows that run at the same time."""

    flows: tuple[Flow, ...]
    mode: Mode = "alone"
    size_bytes: int = DEFAULT_SIZE_BYTES
    timeout_s: float = DEFAULT_TIMEOUT_S
    soak_s: float = 0.0
    keep_access: bool = False  # leave peer access as the user set it
    quick: bool = False  # one batch, where a test in depth takes several and measures more
    precedes_depth: bool = False  # part of a full check's sweep
    scope: Scope | None = None  # of its request, where that decides which flows run at once

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(sorted({gpu for flow in self.flows for gpu in flow.gpus}))

    @property
    def p2p_pairs(self) -> set[tuple[int, ...]]:
        return {tuple(sorted(flow.gpus)) for flow in self.flows if flow.is_p2p}


class WrongWord(Record, frozen=True):
    offset_bytes: Count
    expected: str
    actual: str


class Mismatch(Record, frozen=True):
    wrong_bytes: Count
    compared_bytes: Count
    first: tuple[WrongWord, ...]
    map: tuple[Figure, ...]  # the share of wrong bytes in each equal part of the buffer


class SweepPoint(Record, frozen=True):
    size_bytes: Count
    gbps: Figure


class Skip(Record, frozen=True):
    """Why something was not tested: a cause for programs, and a reason for people."""

    cause: SkipCause
    reason: str
    cuda_error: int | None = None


class Result(Record, frozen=True):
    src: Endpoint
    dst: Endpoint
    route: Route
    verdict: Verdict
    direct: bool | None = None
    tool: str = OWN_TOOL
    mode: Mode = "alone"
    size_bytes: Count | None = None
    checked_bytes: Count | None = None
    gbps: Figure | None = None
    expected_gbps: Figure | None = None
    corruption: Corruption | None = None
    reason: str | None = None
    expected_range_gbps: tuple[Figure, Figure] | None = None
    spread_gbps: tuple[Figure, Figure] | None = None
    copy_latency_us: Figure | None = None
    load_latency_ns: Figure | None = None
    duration_s: Figure | None = None
    sweep: tuple[SweepPoint, ...] = ()
    mismatch: Mismatch | None = None
    cuda_error: int | None = None
    numa_local: bool | None = None
    links: tuple[LinkLoad, ...] = ()
    finished_at: Timestamp | None = None
    design_gbps: Figure | None = None
    skip_cause: SkipCause | None = None
    quick: bool = False
    # How hard the test was meant to be, which a failure's own figures understate.
    precedes_depth: bool = False
    planned_bytes: Count | None = None
    planned_s: Figure | None = None
    flows_at_once: Count | None = None
    round_trips: Count | None = None  # of a hand-off
    round_trip_us: Figure | None = None
    failed_while: HandoffWay | None = None
    version: str | None = None  # of the p2ptui that measured it, from 0.2.0 on
    scope: Scope | None = None
    typical_gbps: tuple[Figure, Figure] | None = None  # on published machines like this one
    # How it stands among other evidence: see standing.py.
    order: Timestamp | None = None  # of recording. It follows the clock, but never goes back
    p2p_refused: bool = False  # the driver refused P2P between its GPUs at the time
    outdated: bool = False  # a figure whose check of the data no longer counts
    avoided: bool = False  # a failure on a path that is no longer used
    from_earlier_run: bool = False  # a check lists it beside its own results, since it still stands

    @property
    def failed(self) -> bool:
        return self.verdict in FAILURES and not self.avoided

    @property
    def was_tested(self) -> bool:
        return self.verdict != "skipped"

    @property
    def test(self) -> tuple[object, ...]:
        """What was tested. Results that are equal in this can replace each other."""
        return self.src, self.dst, self.route, self.mode, self.direct, self.tool

    @property
    def best_gbps(self) -> float:
        return max(self.gbps or 0.0, self.spread_gbps[1] if self.spread_gbps else 0.0)

    @property
    def is_long_enough(self) -> bool:
        """Whether its rate can be judged: a copy of a millisecond, or a large one in depth, hides fixed costs."""
        millisecond_bytes = (self.gbps or 0) * 1e6
        enough_bytes = millisecond_bytes if self.quick else min(_LARGE_BYTES, millisecond_bytes)
        return (self.size_bytes or _LARGE_BYTES) >= enough_bytes

    @property
    def is_too_small(self) -> bool:
        """Whether its copies were so small that they spent their time starting, and so say little of the link."""
        return not self.is_long_enough and (self.size_bytes or 0) < QUICK_BYTES

    @property
    def is_undone(self) -> bool:
        """Whether it was skipped, though it was wanted and possible in principle."""
        return self.verdict == "skipped" and not self.is_ruled_out

    @property
    def is_ruled_out(self) -> bool:
        """Whether the driver or the platform does not offer this test, so that skipping it leaves nothing undone."""
        return self.skip_cause in RULED_OUT

    @property
    def gpus(self) -> tuple[int, ...]:
        return _gpus_at(self.src, self.dst)

    @property
    def cell(self) -> Cell:
        return self.gpus[0], HOST if HOST in (self.src, self.dst) else self.gpus[-1]

    @property
    def is_p2p(self) -> bool:
        return len(self.gpus) == 2 and describe(self.route).direct and self.direct is not False


@cache  # one analysis of sixteen GPUs asks some sixty thousand times
def _gpus_at(src: Endpoint, dst: Endpoint) -> tuple[int, ...]:
    return tuple(sorted({end for end in (src, dst) if isinstance(end, int)}))


def result_of(job: Job, src: Endpoint, dst: Endpoint, route: Route, verdict: Verdict) -> Result:
    """A result with the fields filled in that follow from the job alone."""
    return Result(
        src,
        dst,
        route,
        verdict,
        direct=None if job.keep_access else describe(route).direct,
        mode=job.mode,
        size_bytes=job.size_bytes,
        checked_bytes=0,
        quick=job.quick,
        precedes_depth=job.precedes_depth,
        planned_bytes=job.size_bytes,
        planned_s=job.soak_s or None,
        flows_at_once=len(job.flows),
        version=__version__,
        scope=job.scope,
    )


def unfinished(job: Job, verdict: Verdict, reason: str, cuda_error: int | None = None) -> list[Result]:
    """One result for each leg of a job that gave no figures."""
    legs = (leg for flow in dict.fromkeys(job.flows) for leg in flow.legs)
    return [replace(result_of(job, *leg, verdict), reason=reason, cuda_error=cuda_error) for leg in legs]


def skipped(job: Job, skip: Skip) -> list[Result]:
    results = unfinished(job, "skipped", skip.reason, skip.cuda_error)
    return [replace(result, skip_cause=skip.cause) for result in results]
