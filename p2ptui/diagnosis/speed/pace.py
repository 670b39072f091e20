"""The word for a figure's speed. The verdicts and the colours all ask here."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from p2ptui.diagnosis.judged import Judged
from p2ptui.diagnosis.speed import typical
from p2ptui.diagnosis.speed.figures import slowness
from p2ptui.diagnosis.speed.margins import generous_gbps
from p2ptui.model.formatting import pair_names
from p2ptui.model.machine import Pair
from p2ptui.model.results import Result

Pace: TypeAlias = Literal["normal", "slow", "capped", "low", "unknown"]

_LOW_SHARE = 0.7


def pace(facts: Judged, figure: Result) -> Pace:
    """A figure's speed in a word: "slow" just where a warning says so, "capped" where a slot or setting limits it."""
    word = _pace_at_face_value(facts, figure)
    return "unknown" if figure.is_too_small and word != "slow" else word


def _pace_at_face_value(facts: Judged, figure: Result) -> Pace:
    direct, gbps = figure.direct is not False, figure.gbps or 0.0
    design, trained = facts.design(figure.src, figure.dst, direct), facts.expect(figure.src, figure.dst, direct)
    if _is_warned_of(facts, figure):
        return "slow"
    like_it = typical.of_transfer(facts, figure)
    is_short = like_it and like_it.is_well_above(generous_gbps(figure))
    if not (design and trained):
        return "low" if is_short else "normal" if like_it else "unknown"
    is_held_back = trained.high_gbps < design.high_gbps
    lacks_nvlinks = is_held_back and figure.is_p2p and facts.pair(*figure.gpus).nvlinks
    if lacks_nvlinks or _crosses_a_faulty_link(facts, figure):
        return "slow"
    if gbps >= _LOW_SHARE * design.low_gbps:
        return "low" if is_short and not is_held_back else "normal"
    return "capped" if gbps >= _LOW_SHARE * trained.low_gbps else "low"


def _is_warned_of(facts: Judged, figure: Result) -> bool:
    is_a_slow_route = any(slow.result.test == figure.test and slow.ailment != "latency" for slow in facts.slow_routes)
    return (
        is_a_slow_route
        or figure in facts.slow_beside_siblings
        or bool(slowness(facts, figure, facts.slow_beside_siblings))
    )


def _crosses_a_faulty_link(facts: Judged, figure: Result) -> bool:
    """Whether a link on its way is slow or narrow. The eight lanes of a shared slot are all that it was built for."""
    states = map(facts.link_state, facts.hops_crossed(figure))
    return any(state.is_slow or (state.is_narrow and not state.is_shared_slot) for state in states)


def distrust_text(facts: Judged, pairs: Iterable[Pair]) -> str | None:
    """A clause to say in place of a rate, if any of these pairs has a figure that is faster than the wire."""
    implausible = {result.gpus for result, _ in facts.implausible_figures}
    named = [(pair.a, pair.b) for pair in pairs if (pair.a, pair.b) in implausible]
    return f"the speed measured on {pair_names(named)} is faster than the wire and cannot be trusted" if named else None
