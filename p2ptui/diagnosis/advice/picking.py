"""The best N GPUs for a job."""

import heapq
from collections.abc import Iterator, Sequence

from p2ptui.diagnosis.advice.likeness import group_text, like_groups
from p2ptui.diagnosis.advice.set_ranking import Purpose, SetRanking, sets_that_fail_nccl
from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.findings.parts import some
from p2ptui.diagnosis.remedies.stop_gaps import SHARED_MEMORY_CAVEAT
from p2ptui.diagnosis.speed.bus_bandwidth import expected_for, range_text
from p2ptui.model.address import GPU_UUID
from p2ptui.model.base import Record
from p2ptui.model.errors import EXIT_FAILED, InputError, P2ptuiError
from p2ptui.model.findings import Finding
from p2ptui.model.formatting import counted, gpu_names, listed, pair_names, ranges
from p2ptui.model.snapshot import Status
from p2ptui.topology.nics import nearest_nics


class NoSafeSetError(P2ptuiError):
    exit_code = EXIT_FAILED


class Pick(Record, frozen=True):
    gpus: tuple[int, ...]
    command: str
    verified: bool
    reason: str
    source: str
    status: Status | None
    headline: str | None
    expected_busbw_range_gbps: tuple[float, float] | None
    runner_up: tuple[int, ...] | None
    nics: dict[int, str]  # the nearest to each GPU


def require_count(facts: Analysis, count: int) -> None:
    if not 1 <= count <= len(facts.gpus):
        raise InputError(f"cannot pick {count} of this machine's {counted(len(facts.gpus), 'GPU')}")


def pick(facts: Analysis, count: int, purpose: Purpose = "peers", by_index: bool = False) -> Pick:
    require_count(facts, count)
    ranking = SetRanking(facts, purpose)
    ranked = heapq.nlargest(2, dict.fromkeys(filter(ranking.is_safe, ranking.candidates(count))), key=ranking.score)
    if not ranked:
        raise NoSafeSetError(f"no safe set of {counted(count, 'GPU')} was found: {_why_unsafe(facts)}")
    best, runner_up = ranked[0], ranked[1] if len(ranked) > 1 else None
    verified, snapshot = ranking.is_verified(best), facts.snapshot
    sentences = [f"{'' if verified else 'UNVERIFIED: '}{gpu_names(best)}: {ranking.explain(best)}."]
    if mixture := _mixture(facts, best):
        sentences.append(f"It mixes {mixture}: a job that splits its work evenly is held to the weakest.")
    expected = expected_for(facts, best) if count > 1 else None
    if expected:
        sentences.append(f"Expect {range_text(expected)} of bus bandwidth from NCCL's all-reduce.")
    if count > 1 and facts.lacks_shared_memory:
        sentences.append(f"{SHARED_MEMORY_CAVEAT}.")
    if nics := nearest_nics(facts.nics, best):
        names = [f"{nic.label} for GPU{gpu} ({nic.paths[gpu]})" for gpu, nic in nics.items()]
        sentences.append(f"Nearest NICs: {listed(names, 16)}.")
    sentences += _cautions(facts, ranking, best)
    if runner_up:
        sentences.append(f"Runner-up: {gpu_names(runner_up)}, {_beside_the_best(facts, ranking, runner_up, best)}.")
    return Pick(
        best,
        _command(facts, best, by_index),
        verified,
        " ".join(sentences),
        snapshot.source,
        snapshot.status,
        snapshot.headline,
        expected,
        runner_up,
        {gpu: nic.label for gpu, nic in nics.items()},
    )


def _mixture(facts: Analysis, gpus: Sequence[int]) -> str | None:
    """The kinds of GPU in a set, if it has more than one."""
    groups = like_groups(facts.gpus[gpu] for gpu in gpus)
    return listed([group_text(group) for group in groups], 4) if len(groups) > 1 else None


def _beside_the_best(facts: Analysis, ranking: SetRanking, gpus: Sequence[int], best: Sequence[int]) -> str:
    if ranking.score(gpus) == ranking.score(best):
        return "as good"
    if _mixture(facts, gpus) and not _mixture(facts, best):
        return "which mixes unlike GPUs"
    if troubled := sorted(ranking.troubled.intersection(gpus).difference(best)):
        return f"with a warning against {gpu_names(troubled)}"
    return ranking.explain(gpus)


def _cautions(facts: Analysis, ranking: SetRanking, gpus: Sequence[int]) -> Iterator[str]:
    if not ranking.is_verified(gpus):
        yield "Run p2ptui check to verify it."
    elif any(facts.outcomes.passed_only_quickly(*ends) for ends in ranking.tests_of(gpus)):
        yield "It has had only a quick check."
    if concern := next((f for f in facts.snapshot.findings if f.severity != "info" and concerns(f, gpus)), None):
        yield f"Mind this {concern.severity}: {concern.title}."


def selection_by_index(gpus: Sequence[int]) -> str:
    """The variables that select these GPUs. CUDA numbers them as nvidia-smi does only in PCI order."""
    return f"CUDA_VISIBLE_DEVICES={','.join(map(str, gpus))} CUDA_DEVICE_ORDER=PCI_BUS_ID"


def concerns(finding: Finding, gpus: Sequence[int]) -> bool:
    on_their_own = set(finding.gpus).difference(*finding.pairs)
    in_a_pair = any(a in gpus and b in gpus for a, b in finding.pairs)
    return in_a_pair or not finding.gpus or any(gpu in gpus for gpu in on_their_own)


def _why_unsafe(facts: Analysis) -> str:
    failed = [(pair.a, pair.b) for pair in facts.pairs if facts.has_failed(pair)]
    crashed = sorted({(gpus[0], gpus[1]) for crash in facts.open_crashes for gpus in crash.gpu_sets if len(gpus) == 2})
    reasons = list(facts.unusable_gpus.values())
    reasons += [f"{pair_names(failed)} failed a test, and the findings give a stop-gap"] if failed else []
    reasons += [f"the host went down while testing {pair_names(crashed)}"] if crashed else []
    reasons += [f"NCCL failed on {gpu_names(gpus)}" for gpus in sorted(sets_that_fail_nccl(facts))]
    return "; ".join(some(reasons, 6)) or "each holds a pair that failed a test"


def _command(facts: Analysis, gpus: Sequence[int], by_index: bool) -> str:
    cards = [facts.gpus[gpu] for gpu in gpus]
    # UUIDs mean the same in any device order. Only well-formed ones may reach a shell.
    uuids = {card.uuid: None for card in cards if card.uuid and GPU_UUID.fullmatch(card.uuid)}
    if len(uuids) == len(cards) and not by_index:
        command = f"CUDA_VISIBLE_DEVICES={','.join(uuids)}"
    else:
        command = selection_by_index(gpus)
    nodes = [card.numa_node for card in cards if card.numa_node is not None]
    if len(nodes) < len(cards) or facts.host.os in ("windows", "wsl"):
        return command
    return f"{command} numactl --cpunodebind={ranges(nodes)} --membind={ranges(nodes)}"
