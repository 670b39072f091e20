"""Which sets of GPUs are safe for a job, and how they rank."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, TypeAlias

from p2ptui.diagnosis.advice.likeness import like_groups
from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.facts.outcomes import FAILED_STATES, PairState
from p2ptui.diagnosis.programs.suspects import unsettled_pairs
from p2ptui.diagnosis.speed.figures import exceeded_wire
from p2ptui.diagnosis.speed.margins import coarse
from p2ptui.diagnosis.speed.pace import distrust_text
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.formatting import counted, rate_text
from p2ptui.model.machine import PATH_CLASSES, UNDER_A_SWITCH, Pair
from p2ptui.topology.rates import payload_gbps

Purpose: TypeAlias = Literal["peers", "host"]
_MOST_SETS = 15_000
_MOST_SEEDS = 8


def sets_that_fail_nccl(facts: Analysis) -> set[tuple[int, ...]]:
    """The sets of over two GPUs on which NCCL failed without P2P forced on. A pair's failure is in its state."""
    runs = (*facts.outcomes.collective_failures, *(run for crash in facts.open_crashes for run in crash.collectives))
    return {run.gpus for run in runs if run.failed and run.p2p != "on" and len(run.gpus) > 2}


@dataclass
class _Ties:
    """The pairs between one more GPU and those already chosen, summed up."""

    is_clique: bool = True
    is_verified: bool = True
    direct: int = 0
    slowest_gbps: float = math.inf
    total_gbps: float = 0.0
    nvlinks: int = 0
    on_one_switch: int = 0
    distance: int = 0

    def add(self, pair: Pair, state: PairState, gbps: float) -> None:
        self.is_clique &= state == "verified"
        self.is_verified &= state in ("verified", "staged")
        self.direct += bool(pair.permitted or pair.nvlinks)
        self.slowest_gbps = min(self.slowest_gbps, gbps)
        self.total_gbps += gbps
        self.nvlinks += pair.nvlinks or 0
        self.on_one_switch += pair.path in UNDER_A_SWITCH
        self.distance += PATH_CLASSES.index(pair.path or "SYS")


class SetRanking:
    def __init__(self, facts: Analysis, purpose: Purpose) -> None:
        self._facts, self._purpose = facts, purpose
        self._usable = sorted(facts.gpus.keys() - facts.unusable_gpus.keys())
        self._avoided = {gpus for crash in facts.open_crashes for gpus in crash.gpu_sets}
        self._avoided |= unsettled_pairs(facts)
        self._fail_nccl = sets_that_fail_nccl(facts)
        self.troubled = {
            gpu for f in facts.snapshot.findings if f.kind.troubles_gpus and f.severity != "info" for gpu in f.gpus
        }
        groups = like_groups(facts.gpus[gpu] for gpu in self._usable)
        self._memory_bytes = {gpu.index: group[0].memory_bytes or 0 for group in groups for gpu in group}
        # A troubled GPU is in no group, so that being alike never gets it chosen over a sound one.
        sound_groups = ({gpu.index for gpu in group} - self.troubled for group in groups)
        self._like_groups = sorted(filter(None, sound_groups), key=len, reverse=True) if len(groups) > 1 else []
        self._states = {(a, b): facts.outcomes.state(a, b) for a, b in combinations(self._usable, 2)}
        self._pairs = {ends: facts.pair(*ends) for ends in self._states}
        self._gbps = {ends: self._rate_gbps(pair) for ends, pair in self._pairs.items()}
        self._uplinks = {
            gpu: {
                hop.device.bus_id: payload_gbps(*speed)
                for hop in facts.tree.hops_to_root(gpu)
                if (speed := facts.ceilings.speed(hop))
            }
            for gpu in self._usable
        }

    def _rate_gbps(self, pair: Pair) -> float:
        direct = pair.permitted is not False
        figures = (self._facts.outcomes.figure(*ends, direct) for ends in ((pair.a, pair.b), (pair.b, pair.a)))
        expected = self._facts.expect(pair.a, pair.b, direct)
        rates = [figure.gbps or 0.0 for figure in figures if figure and not exceeded_wire(self._facts, figure)]
        slow = (each for each in self._facts.slow_routes if each.result.gpus == (pair.a, pair.b))
        rates += [each.result.gbps or 0.0 for each in slow]
        return min(rates, default=expected.low_gbps if expected else 0.0)

    def candidates(self, count: int) -> Iterable[tuple[int, ...]]:
        if math.comb(len(self._usable), count) <= _MOST_SETS:
            return combinations(self._usable, count)
        seeds = self._usable[:: math.ceil(len(self._usable) / _MOST_SEEDS)]
        seeds += [min(group) for group in self._like_groups[:_MOST_SEEDS] if group.isdisjoint(seeds)]
        return filter(lambda gpus: len(gpus) == count, (self._grow(gpu, count) for gpu in seeds))

    def _grow(self, first: int, count: int) -> tuple[int, ...]:
        """Build a set from one GPU by adding the best next one each time, for when there are too many sets to try."""
        chosen = {first}
        ties = {gpu: _Ties() for gpu in self._usable if gpu != first}
        sharers = Counter(self._uplinks[first].keys())
        alike = next((group for group in self._like_groups if first in group), set())
        newest = first
        while len(chosen) < count:
            for gpu in list(ties):
                ends = min(gpu, newest), max(gpu, newest)
                if self._is_unsafe(ends) or any(chosen | {gpu} >= set(failed) for failed in self._fail_nccl):
                    del ties[gpu]
                else:
                    ties[gpu].add(self._pairs[ends], self._states[ends], self._gbps[ends])
            if not ties:
                break
            newest = max(ties, key=lambda gpu: (gpu in alike, self._score_of_adding(gpu, ties[gpu], sharers)))
            del ties[newest]
            chosen.add(newest)
            sharers.update(self._uplinks[newest].keys())
        return tuple(sorted(chosen))

    def _score_of_adding(self, gpu: int, ties: _Ties, sharers: Counter[str]) -> tuple[float, ...]:
        """How good one more GPU would be for a set, by the same criteria and in the same order as `_link_score`."""
        share = min((gbps / (sharers[bus_id] + 1) for bus_id, gbps in self._uplinks[gpu].items()), default=0.0)
        is_sound, is_idle = gpu not in self.troubled, not self._facts.gpus[gpu].processes
        memory_bytes = self._memory_bytes[gpu]
        spread = coarse(share), -ties.on_one_switch
        if self._purpose == "host":
            is_verified = self._facts.outcomes.state(gpu, HOST) == "verified"
            return is_sound, memory_bytes, *spread, is_verified, is_idle, -ties.distance
        nearness = (coarse(ties.slowest_gbps), coarse(ties.total_gbps), ties.nvlinks)
        merit = (*nearness, memory_bytes) if ties.direct else (memory_bytes, *spread)
        return ties.is_clique, ties.direct, ties.is_verified, is_sound, *merit, is_idle, -ties.distance

    def _is_unsafe(self, ends: tuple[int, int]) -> bool:
        return self._states[ends] in FAILED_STATES or ends in self._avoided

    def is_safe(self, gpus: Sequence[int]) -> bool:
        if any(set(failed).issubset(gpus) for failed in self._fail_nccl):
            return False
        return not any(map(self._is_unsafe, combinations(gpus, 2)))

    def tests_of(self, gpus: Sequence[int]) -> list[tuple[int, Endpoint]]:
        """The host links or pairs that must have passed for this set to count as verified."""
        if self._purpose == "host" or len(gpus) == 1:
            return [(gpu, HOST) for gpu in gpus]
        return list(combinations(gpus, 2))

    def is_verified(self, gpus: Sequence[int]) -> bool:
        return all(self._facts.outcomes.state(*ends) in ("verified", "staged") for ends in self.tests_of(gpus))

    def _host_shares_gbps(self, gpus: Sequence[int]) -> list[float]:
        sharers = Counter(bus_id for gpu in gpus for bus_id in self._uplinks[gpu])
        return [
            min((gbps / sharers[bus_id] for bus_id, gbps in self._uplinks[gpu].items()), default=0.0) for gpu in gpus
        ]

    def score(self, gpus: Sequence[int]) -> tuple[float, ...]:
        """How good a set is. Likeness comes first, since no link makes up for a card that holds the others back."""
        most_alike = max((len(group.intersection(gpus)) for group in self._like_groups), default=0)
        return most_alike, *self._link_score(gpus)

    def _link_score(self, gpus: Sequence[int]) -> tuple[float, ...]:
        all_ends = list(combinations(gpus, 2))
        pairs = [self._pairs[ends] for ends in all_ends]
        shares = self._host_shares_gbps(gpus)
        sound = -len(self.troubled.intersection(gpus))
        idle = -sum(bool(self._facts.gpus[gpu].processes) for gpu in gpus)
        memory_bytes = min(self._memory_bytes[gpu] for gpu in gpus)
        distance = sum(PATH_CLASSES.index(pair.path or "SYS") for pair in pairs)
        spread = (coarse(min(shares)), coarse(sum(shares)), -sum(pair.path in UNDER_A_SWITCH for pair in pairs))
        if self._purpose == "host" or not pairs:
            return sound, memory_bytes, *spread, self.is_verified(gpus), idle, -distance
        rates = [self._gbps[ends] for ends in all_ends]
        is_clique = all(self._states[ends] == "verified" for ends in all_ends)
        direct = sum(bool(pair.permitted or pair.nvlinks) for pair in pairs)
        nearness = (coarse(min(rates)), coarse(sum(rates)), sum(p.nvlinks or 0 for p in pairs))
        # With no P2P at all, every copy crosses the uplinks, so the set ranks as one for host traffic does.
        merit = (*nearness, memory_bytes) if direct else (memory_bytes, *spread)
        return is_clique, direct, self.is_verified(gpus), sound, *merit, idle, -distance

    def explain(self, gpus: Sequence[int]) -> str:
        all_ends = list(combinations(gpus, 2))
        if self._purpose == "host" or not all_ends:
            share = min(self._host_shares_gbps(gpus))
            each = f", about {rate_text(share)} GB/s each to the host at once" if share else ""
            return f"spread over uplinks as far as they are known{each}"
        refused = sum(self._pairs[ends].permitted is False for ends in all_ends)
        if refused:
            how_many = f"{refused} of {counted(len(all_ends), 'pair')}"
            return f"no clique of this size, so copies go through the host on {how_many}"
        slowest = min(self._gbps[ends] for ends in all_ends)
        if self.is_verified(gpus):
            if distrust := distrust_text(self._facts, self._facts.pairs_among(gpus)):
                return f"a verified clique, but {distrust}"
            return f"a verified clique, whose slowest pair moves {rate_text(slowest)} GB/s"
        permitted = all(self._pairs[ends].permitted for ends in all_ends)
        return "the best-connected permitted clique" if permitted else "the closest GPUs, though P2P status is unknown"
