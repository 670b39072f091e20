"""What has become of an earlier snapshot's problems in a later one. A problem that was not retested is not fixed."""

from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from p2ptui.diagnosis.analysis import Analysis
from p2ptui.diagnosis.findings.retests import Retest
from p2ptui.diagnosis.moves import Moves, place_text
from p2ptui.diagnosis.remedies.places import culprits
from p2ptui.diagnosis.speed.margins import CLEARLY_FASTER
from p2ptui.model import catalogue
from p2ptui.model.base import HOST, Endpoint
from p2ptui.model.findings import Finding
from p2ptui.model.formatting import direction, gpu_names, in_words, rate_text
from p2ptui.model.history import Development, DevelopmentKind
from p2ptui.model.machine import ClueKind
from p2ptui.model.standing import Conditions

Story: TypeAlias = tuple[DevelopmentKind, str]
Ends: TypeAlias = tuple[Endpoint, Endpoint]

_FASTER_BY_ITSELF = 1.3  # times, with no problem gone to explain it. A sound host link wanders by a fifth
_OF_THE_LOG: tuple[ClueKind, ...] = ("xid", "aer", "iommu-fault", "gpu-lost")  # which a reboot wipes


def problems_of(findings: Iterable[Finding]) -> dict[str, Finding]:
    return {found.id: found for found in findings if found.severity != "info"}


def developments(before: Analysis, after: Analysis, of: Collection[str] | None = None) -> list[Development]:
    """What can be told of the earlier problems, or only of those with these ids. Of the rest it says nothing."""
    change = _Change(before, after)
    old, new = (problems_of(facts.snapshot.findings) for facts in (before, after))
    told = (
        (found.id, change.of_a_lasting(found, new[found.id]) if found.id in new else change.of_a_vanished(found))
        for found in old.values()
        if of is None or found.id in of
    )
    return [Development(id, *story, before.snapshot.taken_at) for id, story in told if story]


def new_problems(before: Analysis, after: Analysis) -> list[Development]:
    """The problems that came with a change to the host. A harder test may find an old one, so that does not count."""
    then, now = before.snapshot, after.snapshot
    tested_before = {(each.test, each.quick) for each in then.results if each.was_tested and not each.outdated}
    under_load = (each for each in now.results if each.gbps and each.mode != "alone")
    is_as_hard = all((each.test, each.quick) in tested_before for each in under_load)
    covers_the_same = set(then.not_run) <= set(now.not_run) and _cells(before) >= _cells(after)
    if not (_has_host_changed(before, after) and is_as_hard and covers_the_same):
        return []
    seen_before = {found.id for found in then.findings}
    # A setting that is found now may only have been unreadable before, so only what tests show counts.
    by_tests = (found for found in problems_of(now.findings).values() if found.retest or found.kind.card_or_slot)
    fresh = (f for f in by_tests if f.id not in seen_before and f.kind is not catalogue.BASELINE_MISMATCH)
    return [Development(found.id, "new", found.title, then.taken_at) for found in fresh]


def beyond_problems(before: Analysis, after: Analysis, told: Iterable[Development]) -> list[Development]:
    """What no finding shows: cards that are gone, and an upgrade's gain where nothing `told` has a figure."""
    change = _Change(before, after)
    has_a_figure = any(each.text.endswith("GB/s") for each in told)
    stories = (change.missing_cards(), None if has_a_figure else change.speed_up())
    return [Development(None, *story, before.snapshot.taken_at) for story in stories if story]


def was_an_event(facts: Analysis, problem: Finding) -> bool:
    """Whether a problem is known only as something that happened, so that its absence later proves little."""
    clues = (clue for kind in _OF_THE_LOG for clue in facts.clues(kind))
    is_logged = any(clue.bus_id is None or clue.bus_id in problem.bus_ids for clue in clues)
    is_watched = bool(facts.fallen_links.intersection(problem.bus_ids))
    return not problem.retest and (problem.kind.retest in ("presence", "log") or is_logged or is_watched)


def _has_host_changed(before: Analysis, after: Analysis) -> bool:
    return Conditions.of(before.host).differ_from(Conditions.of(after.host))


def _cells(facts: Analysis) -> set[object]:
    return {result.cell for result in facts.snapshot.results if result.was_tested and result.src != result.dst}


def _paths_of(facts: Analysis, gpus: Collection[int]) -> Iterator[Ends]:
    yield from ((gpu, HOST) for gpu in gpus)
    yield from ((pair.a, pair.b) for pair in facts.pairs if pair.a in gpus or pair.b in gpus)


class _Change:
    def __init__(self, before: Analysis, after: Analysis) -> None:
        self._before, self._after, self._moves = before, after, Moves(before, after)
        self._has_host_changed = _has_host_changed(before, after)

    def of_a_vanished(self, old: Finding) -> Story | None:
        # After a swap the fault may lie with the card or with its old slot, so both must have been retested.
        retests = (Retest(self._before, self._after, mapping) for mapping in self._moves.mappings)
        is_still_noted = any(f.id == old.id and f.confidence == "suspected" for f in self._after.snapshot.findings)
        is_retested = not is_still_noted and all(retest.could_show(old) for retest in retests)
        is_an_event = was_an_event(self._before, old)
        if not is_retested or (is_an_event and not self._was_loaded_since(old)):
            return self._not_retested(old, is_an_event)
        if self._is_now_refused(old):
            return "avoided", f'the driver now refuses P2P where "{old.title}", and the way through the host passes'
        is_same_boot = self._before.host.boot_id and self._before.host.boot_id == self._after.host.boot_id
        if is_an_event or (old.kind.card_or_slot and is_same_boot and not (old.retest or self._has_host_changed)):
            return "not-seen", f'"{old.title}". Such faults come and go, so try p2ptui check --soak 10m too'
        gpus = culprits(self._before, old)
        gain = self._best_gain(old.pairs or _paths_of(self._before, gpus), CLEARLY_FASTER)
        return "fixed", self._as_it_is_now(old, gpus) + (f", {gain[1]}" if gain else "")

    def of_a_lasting(self, old: Finding, new: Finding) -> Story | None:
        was, now = culprits(self._before, old), culprits(self._after, new)
        if len(was) == len(now) == 1 and (story := self._moves.card_or_slot(was[0], now[0])):
            return story
        if not self._has_host_changed:
            return None
        same_as_before = {mapping.get(gpu) for mapping in self._moves.mappings for gpu in old.gpus}
        if not (old.gpus and new.gpus) or same_as_before & set(new.gpus):
            return "not-fixed", new.title
        return ("new", new.title) if _cells(self._before) >= _cells(self._after) else None

    def missing_cards(self) -> Story | None:
        before, after = self._before, self._after
        sees_a_part = any(facts.host.container or facts.host.allocation for facts in (before, after))
        is_this_host = (
            before.host.name == after.host.name and before.snapshot.source == after.snapshot.source != "saved"
        )
        here = {gpu.uuid for gpu in after.gpus.values()}
        gone = [gpu for gpu in before.gpus.values() if gpu.uuid and gpu.uuid not in here]
        if sees_a_part or not (is_this_host and gone and len(after.gpus) < len(before.gpus)):
            return None
        return "missing", in_words(f"the card that was GPU{gpu.index}, in {place_text(gpu)}" for gpu in gone)

    def speed_up(self) -> Story | None:
        gain = self._best_gain(_paths_of(self._before, self._before.gpus), _FASTER_BY_ITSELF)
        return ("faster", f"{direction(*gain[0])}, {gain[1]}") if gain and self._has_host_changed else None

    def _was_loaded_since(self, old: Finding) -> bool:
        outcomes = self._after.outcomes
        gpus = {mapping[gpu] for mapping in self._moves.mappings for gpu in old.gpus} or set(self._after.gpus)
        paths = list(_paths_of(self._after, gpus))
        return all(outcomes.state(*ends) in ("verified", "staged") for ends in paths) and bool(paths)

    def _not_retested(self, old: Finding, is_an_event: bool) -> Story | None:
        """Until the host changes, the problem still stands among the kept results, and needs no word here."""
        is_watched = self._before.fallen_links.intersection(old.bus_ids)
        command = old.retest or ("p2ptui watch during a job" if is_watched else "p2ptui check")
        is_here = all(gpu in self._moves.by_card for gpu in old.gpus)
        if self._has_host_changed and is_here and (old.retest or is_an_event or old.kind.card_or_slot):
            return "not-retested", f'"{old.title}". To see whether it is fixed, run {command}'
        return None

    def _is_now_refused(self, old: Finding) -> bool:
        index = self._moves.by_card
        pairs = (ends for ends in old.pairs if self._before.pair(*ends).permitted is not False)
        is_refused = (self._after.pair(index[a], index[b]).permitted is False for a, b in pairs)
        has_failed = old.kind is catalogue.NCCL_FAILED and any(r.used_p2p for r in self._before.snapshot.collectives)
        return any(is_refused) or (has_failed and not any(pair.permitted for pair in self._after.pairs))

    def _as_it_is_now(self, old: Finding, gpus: Collection[int]) -> str:
        hops = self._after.tree.hops()
        links = [self._after.link_state(hops[bus_id][0]) for bus_id in old.bus_ids if bus_id in hops]
        subject = f"{gpu_names(map(self._moves.now_in_place_of, gpus))} run{'s' * (len(gpus) == 1)}" if gpus else ""
        if old.kind is catalogue.LINK_NARROW and links and all(link.width for link in links):
            return f"{subject} {in_words(f'x{link.width}' for link in links)} again"
        if old.kind is catalogue.LINK_SLOW and links and all(link.loaded_generation for link in links):
            return f"{subject} {in_words(f'Gen{link.loaded_generation}' for link in links)} again"
        return f'a retest no longer finds that "{old.title}"'

    def _best_gain(self, paths: Iterable[Ends], least_times: float) -> tuple[Ends, str] | None:
        """The path that gained most, as it is numbered now, and its two figures in words."""
        gains = []
        for src, dst in paths:
            if any(end != HOST and end not in self._moves.by_card for end in (src, dst)):
                continue
            here = self._now(src), self._now(dst)
            was, now = self._before.outcomes.shown_figure(src, dst), self._after.outcomes.shown_figure(*here)
            if was and now and was.gbps and now.gbps and was.is_long_enough and now.is_long_enough:
                gains.append((now.gbps / was.gbps, here, f"{rate_text(was.gbps)} to {rate_text(now.gbps)} GB/s"))
        times, ends, text = max(gains, key=lambda gain: round(gain[0], 1), default=(0.0, (HOST, HOST), ""))
        return (ends, text) if times > least_times else None

    def _now(self, end: Endpoint) -> Endpoint:
        return HOST if end == HOST else self._moves.now_in_place_of(int(end))
