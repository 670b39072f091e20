"""Which jobs answer a request, and in what order."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from p2ptui.model.base import HOST, Endpoint, Record
from p2ptui.model.results import (
    DEFAULT_SIZE_BYTES,
    DEFAULT_TIMEOUT_S,
    MOST_PEERS,
    QUICK_BYTES,
    Cell,
    Flow,
    Job,
    Mode,
    Result,
    Scope,
)
from p2ptui.model.routes import (
    COPY_ROUTES,
    GPU_CONTROL,
    HOST_CONTROL,
    PLAIN_COPY,
    PROGRAM_ROUTES,
    REQUIRED_ROUTES,
    ROUTES,
    Route,
    describe,
)

_LOAD_S = 4.0


class Targets(Record, frozen=True):
    pairs: tuple[tuple[int, int], ...] = ()
    hosts: tuple[int, ...] = ()  # GPUs whose host link is tested
    selves: tuple[int, ...] = ()  # GPUs tested against themselves

    @staticmethod
    def of(ends: Iterable[tuple[Endpoint, Endpoint]]) -> "Targets":
        cells = list(ends)
        between_gpus = [(a, b) for a, b in cells if isinstance(a, int) and isinstance(b, int)]
        pairs = {(min(a, b), max(a, b)) for a, b in between_gpus if a != b}
        hosts = {end for cell in cells if HOST in cell for end in cell if isinstance(end, int)}
        selves = {a for a, b in between_gpus if a == b}
        return Targets(tuple(sorted(pairs)), tuple(sorted(hosts)), tuple(sorted(selves)))

    @staticmethod
    def among(gpus: Iterable[int]) -> "Targets":
        """Target every pair of these GPUs, and their host links."""
        chosen = tuple(sorted(gpus))
        return Targets(tuple(combinations(chosen, 2)), chosen)

    @property
    def gpus(self) -> list[int]:
        return sorted({*self.hosts, *self.selves, *(gpu for pair in self.pairs for gpu in pair)})


class Options(Record, frozen=True):
    size_bytes: int = DEFAULT_SIZE_BYTES
    timeout_s: float = DEFAULT_TIMEOUT_S
    routes: tuple[Route, ...] = ROUTES
    soak_s: float = 60.0
    quick: bool = False  # stop after the sweep
    nccl_library: Path | None = None  # None: the one that the user's jobs would load
    python: Path | None = None  # of the user's jobs. None: the active one
    optional_tools: tuple[str, ...] = ()  # having no usable one of these leaves nothing undone

    @property
    def in_full(self) -> "Options":
        """These options, with every route and a size at which speed can be judged."""
        size_bytes = self.size_bytes if self.size_bytes >= QUICK_BYTES else DEFAULT_SIZE_BYTES
        return replace(self, routes=ROUTES, size_bytes=size_bytes)


class Knowledge(Protocol):
    def is_refused(self, a: int, b: int) -> bool: ...

    def has_failed(self, flow: Flow) -> bool: ...


class Planner:
    def __init__(self, targets: Targets, options: Options, known: Knowledge) -> None:
        self._targets, self._options, self._known = targets, options, known
        self._every_route = set(options.routes) >= {*REQUIRED_ROUTES, HOST_CONTROL, GPU_CONTROL}
        self._direct = [route for route in REQUIRED_ROUTES if route in options.routes]
        self._of_programs = [route for route in PROGRAM_ROUTES if route in options.routes]

    def verify(self) -> list[Job]:
        """Plan a check breadth first: a quick sweep of the chosen routes in both directions, then each in depth."""
        options, jobs = self._options, self._every_test()
        lone = [job for job in jobs if job.mode == "alone"]
        if options.quick:
            return [replace(job, quick=True) for job in lone]
        size_bytes = min(options.size_bytes, QUICK_BYTES)
        swept = (job for job in lone if not _maps_a_peer(job.flows[0]))
        sweep = [replace(job, size_bytes=size_bytes, quick=True, precedes_depth=True) for job in swept]
        return sweep + [job for job in jobs if not self._is_mere_control(job.flows[0])]

    def _every_test(self) -> list[Job]:
        """Every test of the targets at full size: controls first, then one pair at a time, so a crash names a pair."""
        targets, routes = self._targets, self._options.routes
        jobs = [self._job(Flow(gpu, gpu, GPU_CONTROL)) for gpu in targets.gpus if GPU_CONTROL in routes]
        if HOST_CONTROL in routes:
            alone = targets.selves if self._every_route else sorted({*targets.selves, *targets.hosts})
            jobs += [self._job(Flow(gpu, gpu, HOST_CONTROL)) for gpu in alone]
        for gpu in targets.hosts:
            jobs += [self._job(flow) for flow in self._host_flows(gpu)]
            if self._every_route:
                jobs.append(self._job(*[Flow(gpu, HOST, PLAIN_COPY)] * 2, mode="both-ways"))
        jobs += map(self._job, self._program_flows_of_one_gpu())
        for a, b in targets.pairs:
            if HOST_CONTROL in routes:
                jobs += map(self._job, _both_ways(a, b, HOST_CONTROL))
            jobs += [self._job(flow) for route in self._direct for flow in _both_ways(a, b, route)]
            if self._every_route and not self._known.is_refused(a, b):
                jobs.append(self._job(*_both_ways(a, b, PLAIN_COPY), mode="both-ways"))
            jobs += map(self._job, self._program_flows_between(a, b))
        return jobs

    def _program_flows_of_one_gpu(self) -> list[Flow]:
        """The flows by programs' routes on host links, and within each GPU that was named or has a failure to clear."""
        targets, routes = self._targets, self._of_programs
        named = () if self._every_route else targets.selves
        controls = (Flow(gpu, gpu, route) for gpu in targets.gpus for route in routes)
        to_host = [Flow(gpu, HOST, route) for gpu in targets.hosts for route in routes if describe(route).host_trip]
        return [flow for flow in controls if flow.src in named or self._known.has_failed(flow)] + to_host

    def _program_flows_between(self, a: int, b: int) -> list[Flow]:
        """A pair's flows by programs' routes: first those that need peer access, then the rest, grouped by mapping."""
        flows = (flow for route in self._of_programs for flow in _both_ways(a, b, route))
        return sorted(flows, key=lambda flow: (describe(flow.route).sharing or "", flow.starter_first))

    def _is_mere_control(self, flow: Flow) -> bool:
        """Whether a flow needs only the sweep: a staged copy on a permitted pair, with no failure to clear."""
        if flow.route != HOST_CONTROL or len(flow.gpus) < 2 or not self._every_route:
            return False
        return not (self._known.is_refused(*flow.gpus) or self._known.has_failed(flow))

    def again(self, results: Collection[Result]) -> list[Job]:
        """Plan the tests of a check that gave these results once more, each as hard as it was."""
        wanted = {(result.src, result.dst, result.route, result.quick) for result in results}
        lone = (job for job in self.verify() if job.mode == "alone")
        return [job for job in lone if any((*leg, job.quick) in wanted for leg in job.flows[0].legs)]

    def copy(self) -> list[Job]:
        """Plan one verified copy for each target, with peer access as the user left it."""
        jobs = [replace(self._job(Flow(a, b, PLAIN_COPY)), keep_access=True) for a, b in self._targets.pairs]
        jobs += [self._job(Flow(gpu, HOST, PLAIN_COPY)) for gpu in self._targets.hosts]
        return jobs + [self._job(Flow(gpu, gpu, GPU_CONTROL)) for gpu in self._targets.selves]

    def load(self) -> list[Job]:
        """Plan enough traffic on each host link to show its speed under load."""
        flows = (Flow(gpu, HOST, PLAIN_COPY) for gpu in self._targets.hosts)
        return [replace(self._job(flow, mode="soak"), soak_s=_LOAD_S) for flow in flows]

    def together(self) -> list[Job]:
        """Plan all host links at once, a ring of peers, and all to all. Each flow runs alone first, for comparison."""
        groups = [[Flow(gpu, HOST, PLAIN_COPY) for gpu in self._targets.hosts], self._ring()]
        jobs = []
        for flows in (group for group in groups if len(group) > 1):
            jobs += [*map(self._job, flows), self._job(*flows, mode="together")]
        directions = self._all_to_all() if len(self._targets.gpus) > 2 else []
        routes = [route for route in COPY_ROUTES if route in self._direct] if len(directions) > 2 else []
        for route in routes:
            flows = [Flow(src, dst, route) for src, dst in directions]
            jobs += [job for job in map(self._job, flows) if job not in jobs]
            jobs.append(self._job(*flows, mode="all-to-all"))
        return [job if job.mode == "alone" else replace(job, scope=self._scope()) for job in jobs]

    def everything(self) -> list[Job]:
        """Each transfer alone, and then those that run together."""
        jobs = self.verify()
        return [*jobs, *(job for job in self.together() if job not in jobs)]

    def soak(self) -> list[Job]:
        """Share the soak time among the host links and rounds of pairs that have no GPU in common."""
        targets = self._targets
        host_flows_by_route = zip(*map(self._host_flows, targets.hosts), strict=True)
        within_gpus = [Flow(gpu, gpu, GPU_CONTROL) for gpu in targets.selves]
        groups = [*host_flows_by_route, *self._soak_groups_of_pairs(), within_gpus]
        if self._options.routes != ROUTES:  # programs' routes run one at a time, and would take most of the soak
            between_pairs = (flow for pair in targets.pairs for flow in self._program_flows_between(*pair))
            groups += [[flow] for flow in (*self._program_flows_of_one_gpu(), *between_pairs) if self._can_run(flow)]
        groups = [flows for flows in groups if flows]
        jobs, soak_s = [self._job(*flows, mode="soak") for flows in groups], self._options.soak_s
        return [replace(job, soak_s=soak_s / len(jobs), scope=self._scope(soak_s)) for job in jobs]

    def _scope(self, soak_s: float | None = None) -> Scope:
        targets, routes = self._targets, self._options.routes
        cells: list[Cell] = [*targets.pairs, *((g, HOST) for g in targets.hosts), *((g, g) for g in targets.selves)]
        is_whole = targets == Targets.among(targets.gpus)
        return Scope(tuple(targets.gpus), () if is_whole else tuple(cells), () if routes == ROUTES else routes, soak_s)

    def _soak_groups_of_pairs(self) -> Iterator[Sequence[Flow]]:
        """Each round's flows: its permitted pairs by each direct route in turn, then the others through the host."""
        if self._of_programs and not self._direct:
            return
        for pairs in _rounds(self._targets.pairs):
            permitted = [pair for pair in pairs if self._direct and not self._known.is_refused(*pair)]
            for route in self._direct:
                yield [flow for a, b in permitted for flow in _both_ways(a, b, route)]
            yield [flow for a, b in pairs if (a, b) not in permitted for flow in _both_ways(a, b, HOST_CONTROL)]

    def _can_run(self, flow: Flow) -> bool:
        return not (flow.is_p2p and self._known.is_refused(*flow.gpus))

    def _job(self, *flows: Flow, mode: Mode = "alone") -> Job:
        return Job(flows, mode, self._options.size_bytes, self._options.timeout_s)

    def _host_flows(self, gpu: int) -> list[Flow]:
        trips = dict.fromkeys(filter(None, (describe(route).host_trip for route in self._direct)))
        return [Flow(gpu, HOST, outward) for outward, _ in trips]

    def _ring(self) -> list[Flow]:
        """The flows of a ring, in which each GPU sends one and receives one. Nearest neighbours are joined first."""
        gpus = self._targets.gpus
        directions = [(src, dst) for a, b in self._targets.pairs for src, dst in ((a, b), (b, a))]
        steps_ahead = {(src, dst): (gpus.index(dst) - gpus.index(src)) % len(gpus) for src, dst in directions}
        flows: list[Flow] = []
        for src, dst in sorted(directions, key=lambda ends: steps_ahead[ends]):
            if all(flow.src != src and flow.dst != dst for flow in flows):
                flows.append(Flow(src, dst, HOST_CONTROL if self._known.is_refused(src, dst) else PLAIN_COPY))
        return flows

    def _all_to_all(self) -> list[tuple[int, int]]:
        """The permitted directions, ordered by distance so that each GPU starts with a different peer."""
        gpus = self._targets.gpus
        distances = list(range(1, len(gpus)))
        if len(distances) > MOST_PEERS:  # CUDA allows no more, so each GPU takes peers from near to far
            farthest, count = (len(gpus) - 1) // 2, MOST_PEERS // 2
            forward = {1 + round(step * (farthest - 1) / (count - 1)) for step in range(count)}
            distances = sorted({*forward, *(len(gpus) - distance for distance in forward)})
        ends = ((gpu, gpus[(place + distance) % len(gpus)]) for distance in distances for place, gpu in enumerate(gpus))
        pairs = {pair for pair in self._targets.pairs if not self._known.is_refused(*pair)}
        return [(src, dst) for src, dst in ends if (min(src, dst), max(src, dst)) in pairs]


def controls_for(job: Job) -> list[Job]:
    """The jobs that tell a bad link from a bad GPU. They run in depth, since a rare fault can pass a quick one."""
    flows = [Flow(gpu, gpu, GPU_CONTROL) for gpu in job.gpus]
    flows += [Flow(flow.src, flow.dst, HOST_CONTROL) for flow in job.flows if flow.is_p2p]
    # A staged copy crosses two host links, and only their own tests say which is at fault.
    staged = (flow for flow in job.flows if flow.route == HOST_CONTROL and len(flow.gpus) == 2)
    flows += [Flow(gpu, HOST, PLAIN_COPY) for flow in staged for gpu in flow.gpus]
    # Within one GPU, a program's route shows whether its mechanism works at all.
    of_programs = (flow for flow in job.flows if flow.route in PROGRAM_ROUTES and flow.src != flow.dst)
    flows += [Flow(gpu, gpu, flow.route) for flow in of_programs for gpu in flow.gpus]
    return [Job((flow,), "alone", job.size_bytes, job.timeout_s) for flow in flows]


def _maps_a_peer(flow: Flow) -> bool:
    """Whether a flow maps a peer's memory. That turns the pair's peer access off, so the sweep leaves it out."""
    return flow.is_p2p and flow.needs_partner


def _both_ways(a: int, b: int, route: Route) -> tuple[Flow, Flow]:
    return Flow(a, b, route), Flow(b, a, route)


def _rounds(pairs: Sequence[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Sort pairs into rounds, in each of which no two pairs have a GPU in common."""
    rounds: list[list[tuple[int, int]]] = []
    for pair in pairs:
        if with_room := [others for others in rounds if all(set(pair).isdisjoint(other) for other in others)]:
            with_room[0].append(pair)
        else:
            rounds.append([pair])
    return rounds
