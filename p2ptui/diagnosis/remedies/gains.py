"""What a finding's fixes should gain, in GB/s, going by the design figures."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from p2ptui.diagnosis.facts import cards
from p2ptui.diagnosis.judged import Judged
from p2ptui.diagnosis.speed import typical
from p2ptui.diagnosis.speed.bus_bandwidth import expected_of, faster_without_p2p, slow_runs
from p2ptui.model import catalogue
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.catalogue import FindingKind
from p2ptui.model.findings import Finding, Gain
from p2ptui.model.formatting import rate_text
from p2ptui.model.machine import Pair
from p2ptui.model.pci import LinkLoad
from p2ptui.topology.ceilings import Ceilings
from p2ptui.topology.rates import NVLINK_EFFICIENCY, payload_gbps
from p2ptui.topology.tree import Hop

Rates = tuple[float | None, float]  # now, where that is known, and after the fix


def gain_of(facts: Judged, found: Finding) -> Gain | None:
    """The largest gain on any of the finding's paths, or None if it is not about speed or no gain can be told."""
    rates = _RATES.get(found.kind)
    gain = _largest(rates(facts, found)) if rates else None
    if gain is None or gain.now_gbps is None:
        return gain
    is_of_links = rates in (_of_links, _of_nvlinks)  # only these have a figure where none was measured
    was_timed = all(_measured(facts, gpu, HOST) for gpu in found.gpus)
    is_of_pairs = rates in (_of_direct_copies, _of_a_bridge)
    is_from_host_route = is_of_pairs and all(_lacks_p2p(facts, pair) for pair in _pairs(facts, found))
    return replace(gain, is_measured=was_timed or not is_of_links, is_from_host_route=is_from_host_route)


def _largest(rates: Iterable[Rates]) -> Gain | None:
    gains = [(now, after) for now, after in rates if now is None or _as_shown(after) > _as_shown(now) > 0]
    if not gains:
        return None
    now, after = max(gains, key=lambda gain: gain[1] / gain[0] if gain[0] else 0.0)
    return Gain(now and _as_shown(now), _as_shown(after))


def _as_shown(gbps: float) -> float:
    return float(rate_text(gbps))


def _measured(facts: Judged, src: Endpoint, dst: Endpoint, direct: bool = True) -> float | None:
    figure = facts.outcomes.figure(src, dst, direct)
    return figure.gbps if figure and figure.is_long_enough else None


def _scaled(measured_gbps: float | None, ceiling_gbps: float, mended_gbps: float) -> Rates:
    """A measured rate grows as its ceiling does, so whatever else holds it back is not promised away."""
    now_gbps = _as_shown(min(measured_gbps or ceiling_gbps, ceiling_gbps))
    return now_gbps, now_gbps * mended_gbps / ceiling_gbps


def _of_links(facts: Judged, found: Finding) -> Iterator[Rates]:
    """The GPUs' host copies, with the finding's links mended and all other links as they are."""
    hops = {bus_id: hop for bus_id, (hop, _) in facts.tree.hops().items() if bus_id in found.bus_ids}
    mended = Ceilings(facts.tree, facts.loads | {at: _mended(facts, hop, found.kind) for at, hop in hops.items()})
    for gpu in found.gpus:
        now, after = facts.ceilings.host(gpu), mended.host(gpu)
        if hops and now and after:
            yield _scaled(_measured(facts, gpu, HOST), now.nominal_gbps, after.nominal_gbps)
    for clue in () if hops else facts.clues("link"):  # a row of nvidia-smi, which has no place in the tree
        link, design = clue.link, clue.gpus and cards.built_for(facts.gpus[clue.gpus[0]])
        if link and link.width and link.max_generation and design and set(clue.gpus) <= set(found.gpus):
            is_narrow = found.kind is catalogue.LINK_NARROW
            speed = (link.max_generation, design[1]) if is_narrow else (design[0], link.width)
            yield payload_gbps(link.max_generation, link.width), payload_gbps(*speed)


def _mended(facts: Judged, hop: Hop, kind: FindingKind) -> LinkLoad:
    state, (generation, width) = facts.link_state(hop), facts.ceilings.speed(hop) or (None, None)
    if kind is catalogue.LINK_NARROW:
        width = state.full_width
    elif kind is catalogue.LINK_SLOW:
        generation = state.allowed_generation
    else:
        generation = hop.device.link.design_generation or hop.device.link.max_generation
    return LinkLoad(hop.device.bus_id, generation, width)


def _pairs(facts: Judged, found: Finding) -> list[Pair]:
    return [facts.pair(*ends) for ends in found.pairs] or facts.pairs_among(found.gpus)


def _lacks_p2p(facts: Judged, pair: Pair) -> bool:
    return facts.has_failed(pair) or pair.permitted is False


def _of_direct_copies(facts: Judged, found: Finding) -> Iterator[Rates]:
    """The pairs that are slow, or that must go through the host, against what their direct path should carry."""
    slow = {result.gpus: result.gbps for result, _ in facts.slow_results if result.is_p2p}
    for pair in _pairs(facts, found):
        path = facts.expect(pair.a, pair.b)  # none of these fixes widens a link
        # A current driver refuses P2P on these cards, so to update it gains no speed.
        if not path or (found.severity == "error" and pair in facts.offered_on_geforce):
            continue
        if _lacks_p2p(facts, pair):
            yield _measured(facts, pair.a, pair.b, direct=False), path.nominal_gbps
        elif (pair.a, pair.b) in slow:
            yield slow[pair.a, pair.b], path.nominal_gbps


def _of_host_copies(facts: Judged, found: Finding) -> Iterator[Rates]:
    for result, _ in facts.slow_results:
        if not result.is_p2p and result.gpus[0] in found.gpus and (design := facts.design(result.src, result.dst)):
            yield result.gbps, design.nominal_gbps


def _of_nvlinks(facts: Judged, found: Finding) -> Iterator[Rates]:
    for pair in (pair for pair in facts.pairs if pair.nvlinks and {pair.a, pair.b} & set(found.gpus)):
        now, design = facts.expect(pair.a, pair.b), facts.design(pair.a, pair.b)
        if now and design:
            yield _scaled(_measured(facts, pair.a, pair.b), now.high_gbps, design.high_gbps)


def _of_a_bridge(facts: Judged, found: Finding) -> Iterator[Rates]:
    for pair in _pairs(facts, found):
        if bridge_gbps := min(map(cards.bridge_gbps, facts.cards_of(pair))):
            yield _measured(facts, pair.a, pair.b, direct=False), bridge_gbps * NVLINK_EFFICIENCY[0]


def _beside_siblings(facts: Judged, found: Finding) -> Iterator[Rates]:
    parts = (part for part in facts.slow_parts if set(part.gpus) <= set(found.gpus))
    return ((each.result.gbps, each.usual_gbps) for part in parts for each in part.shortfalls)


def _of_routes(facts: Judged, _found: Finding) -> Iterator[Rates]:
    slow = (slow for slow in facts.slow_routes if slow.ailment in ("kernels", "both-ways"))
    return ((each.result.gbps, each.yardstick.gbps) for each in slow if each.yardstick and each.yardstick.gbps)


def _of_crowded_flows(facts: Judged, _found: Finding) -> Iterator[Rates]:
    return ((flow.gbps, flow.links_gbps) for run in facts.all_to_alls for flow in run.collapsed)


def _of_nccl(facts: Judged, _found: Finding) -> Iterator[Rates]:
    for run, _ in slow_runs(facts):
        off, like_it = faster_without_p2p(facts, run), typical.of_all_reduce(facts, run)
        after_gbps = like_it.low if like_it else off.busbw_gbps if off else (expected_of(facts, run) or (0, 0))[0]
        yield run.busbw_gbps, after_gbps or 0.0


_AGAINST_THE_DIRECT_PATH = (
    *(catalogue.P2P_CORRUPT, catalogue.P2P_HANG, catalogue.P2P_ERROR, catalogue.P2P_SLOW, catalogue.P2P_MAP_FAILED),
    *(catalogue.ACS_REDIRECT, catalogue.IOMMU_TRANSLATING, catalogue.IOMMU_FAULT, catalogue.BAR1_SMALL),
    *(catalogue.CHIPSET_UNSUPPORTED, catalogue.GEFORCE_NO_P2P),
)
_RATES: dict[FindingKind, Callable[[Judged, Finding], Iterable[Rates]]] = {
    **dict.fromkeys((catalogue.LINK_NARROW, catalogue.LINK_SLOW, catalogue.LINK_CAPPED), _of_links),
    **dict.fromkeys(_AGAINST_THE_DIRECT_PATH, _of_direct_copies),
    catalogue.HOST_SLOW: _of_host_copies,
    catalogue.NVLINK_DOWN: _of_nvlinks,
    catalogue.NVLINK_BRIDGE_NEEDED: _of_a_bridge,
    catalogue.GPU_SLOW: _beside_siblings,
    catalogue.ROUTE_SLOW: _of_routes,
    catalogue.P2P_COLLAPSE: _of_crowded_flows,
    catalogue.NCCL_SLOW: _of_nccl,
}
