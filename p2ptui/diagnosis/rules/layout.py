"""Consequences of where the GPUs sit."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from p2ptui.diagnosis.findings.parts import ends_of, some
from p2ptui.diagnosis.findings.rule import Draft, detects
from p2ptui.diagnosis.judged import Judged
from p2ptui.diagnosis.remedies.forms import anywhere
from p2ptui.diagnosis.remedies.steps import CHECK_TOGETHER, at_the_card, look
from p2ptui.diagnosis.speed.sharing import HARMFUL_SLOWDOWN, Contention, contentions
from p2ptui.model import catalogue
from p2ptui.model.formatting import gpu_names, listed, pair_names, rate_text, speed_text
from p2ptui.model.machine import UNDER_A_SWITCH
from p2ptui.topology import boards
from p2ptui.topology.rates import line_gbps, payload_gbps
from p2ptui.topology.tree import Hop


@detects(catalogue.CROSS_SOCKET)
def cross_socket(facts: Judged) -> Draft | None:
    pairs = [pair for pair in facts.pairs if facts.may_cross_sockets(pair)]
    if not pairs:
        return None
    known = all(facts.tree.crosses_sockets(pair.a, pair.b) for pair in pairs)
    groups: dict[str, list[int]] = {}
    for gpu in facts.gpus.values():
        if gpu.socket is not None or gpu.cpus:
            groups.setdefault(f"socket {gpu.socket}" if known else f"CPUs {gpu.cpus}", []).append(gpu.index)
    harmless = not any(map(facts.has_failed, pairs))
    on_nvlink = all(pair.nvlinks for pair in pairs)
    return Draft(
        "info",
        f"The GPUs {'span' if known else 'seem to span'} CPU sockets"
        + (", which is no fault in itself" if harmless else ""),
        confirmed=known,
        pairs=pairs,
        evidence=[
            *some(f"{gpu_names(gpus)}: {place}." for place, gpus in groups.items()),
            "Peer traffic uses NVLink, so only host traffic can cross."
            if on_nvlink
            else f"PCIe traffic of {pair_names(ends_of(pairs))} crosses between CPUs, which can be slower.",
            None if known else "One CPU that is split into NUMA nodes looks the same.",
        ],
        remedies=[
            None if known else look("Count the sockets", "lscpu"),
            look("Keep a small job and its memory on one socket", anywhere("p2ptui pick 2")),
        ],
    )


class _Uplink(NamedTuple):
    hop: Hop
    gpus: list[int]
    generation: int
    width: int


def _oversubscribed(facts: Judged) -> Iterator[_Uplink]:
    for hop, gpus in facts.tree.hops().values():
        speed = facts.ceilings.speed(hop)
        own_speeds = filter(None, (facts.ceilings.speed(facts.tree.hops_to_root(gpu)[0]) for gpu in gpus))
        if len(gpus) > 1 and speed and line_gbps(*speed) < sum(line_gbps(*each) for each in own_speeds):
            yield _Uplink(hop, gpus, *speed)


@detects(catalogue.SHARED_UPLINK)
def shared_uplink(facts: Judged) -> Draft | None:
    uplinks = {uplink.hop.device.bus_id: uplink for uplink in _oversubscribed(facts)}
    if not uplinks:
        return _shared_by_path_class(facts)
    slowed = [each for each in contentions(facts) if each.bottleneck and each.bottleneck.device.bus_id in uplinks]
    sharers = {gpu for uplink in uplinks.values() for gpu in uplink.gpus}
    is_built_in = all(boards.is_module(facts.gpus[gpu]) for gpu in sharers)  # modules have no other slot to go to
    is_harmful = slowed and _typical_slowdown(slowed) >= HARMFUL_SLOWDOWN and not is_built_in
    if is_harmful:
        uplinks = _seen_crowded(uplinks, slowed)
    gpus = [gpu for uplink in uplinks.values() for gpu in uplink.gpus]
    return Draft(
        "warning" if is_harmful else "info",
        f"{gpu_names(gpus)} share uplinks that are narrower than their sum",
        gpus=gpus,
        bus_ids=uplinks,
        evidence=[*some(map(_capacity, uplinks.values())), *(_measured_slowdown(facts, slowed) if slowed else ())],
        remedies=[
            None if slowed else look("Measure it", CHECK_TOGETHER),
            look("For jobs bound by host traffic, spread over uplinks", anywhere("p2ptui pick 2 --for host")),
            at_the_card(facts, "Spread the cards over more root ports") if slowed and not is_built_in else None,
        ],
    )


def _seen_crowded(uplinks: Mapping[str, _Uplink], slowed: Sequence[Contention]) -> dict[str, _Uplink]:
    """The uplinks of the GPUs that were seen to slow each other. A warning leaves out those that were not tested."""
    slowed_gpus = {gpu for each in slowed for gpu in each.result.gpus}
    return {bus_id: uplink for bus_id, uplink in uplinks.items() if slowed_gpus.intersection(uplink.gpus)}


def _typical_slowdown(slowed: Sequence[Contention]) -> float:
    return statistics.median(each.slowdown for each in slowed)


def _capacity(uplink: _Uplink) -> str:
    gbps = payload_gbps(uplink.generation, uplink.width)
    return (
        f"{gpu_names(uplink.gpus)} share {uplink.hop.label}, {speed_text(uplink.generation, uplink.width)}:"
        f" about {rate_text(gbps)} GB/s in all, or {rate_text(gbps / len(uplink.gpus))} each when all are busy."
    )


def _measured_slowdown(facts: Judged, slowed: Sequence[Contention]) -> Iterator[str]:
    by_gpu = {each.result.gpus[0]: each for each in slowed if len(each.result.gpus) == 1}
    yield from some(
        f"GPU{gpu}: {rate_text(each.alone_gbps)} GB/s alone, {rate_text(each.together_gbps)} together."
        for gpu, each in by_gpu.items()
    )
    typical, worst = _typical_slowdown(slowed), max(each.slowdown for each in slowed)
    at_worst = f" ({worst:.0f}x for the GPUs that are fastest alone)" if worst > 1.3 * typical else ""
    yield f"Sharing explains a slowdown of about {typical:.0f}x{at_worst}, and no more."
    if startups := [f"GPU{gpu.index} {gpu.startup_s:.2f} s" for gpu in facts.gpus.values() if gpu.startup_s]:
        yield f"If your program is slower still, it may be timing CUDA's start-up: {listed(startups, 8)}."


def _shared_by_path_class(facts: Judged) -> Draft | None:
    switched = (pair for pair in facts.pairs if pair.path in UNDER_A_SWITCH)
    pairs = [pair for pair in switched if not any(map(facts.ceilings.speed, facts.tree.hops_to_root(pair.a)[1:]))]
    if not pairs:
        return None
    return Draft(
        "info",
        "GPUs under one switch probably share its uplink",
        confirmed=False,
        pairs=pairs,
        evidence=[
            f"One switch serves {pair_names(ends_of(pairs))}; the width of its uplink is not given.",
            "Without P2P, neighbours' copies cross that uplink too, so a farther pair can be faster.",
        ],
        remedies=[look("Measure it", CHECK_TOGETHER), look("Read the widths", "sudo lspci -vvv", root=True)],
    )
