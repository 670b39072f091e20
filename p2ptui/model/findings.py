"""What the rules conclude."""

from typing import Literal, TypeAlias

from p2ptui.model.base import Figure, Record
from p2ptui.model.catalogue import KINDS, FindingKind

Severity: TypeAlias = Literal["error", "warning", "info"]
Confidence: TypeAlias = Literal["confirmed", "suspected"]
Actor: TypeAlias = Literal["you", "root", "BIOS", "provider"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


class Gain(Record, frozen=True):
    now_gbps: Figure | None
    after_gbps: Figure
    is_measured: bool = False  # the first figure. The second always comes from the design, or from like paths
    is_from_host_route: bool = False  # the first figure is a copy through the host, since P2P fails or is refused


class Need(Record, frozen=True):
    """What a costly change needs before it can work."""

    text: str
    is_met: bool | None


class PublishedGain(Record, frozen=True):
    """What somebody's real program gained by a change, or failed to."""

    text: str
    source: str


class Remedy(Record, frozen=True):
    action: str
    who: Actor
    risk: str
    survives_reboot: bool | None  # None: it changes nothing that could last
    command: str | None = None
    kind: Literal["stop-gap", "look", "fix"] = "fix"
    gain: Gain | None = None
    needs: tuple[Need, ...] = ()
    published: tuple[PublishedGain, ...] = ()


class Finding(Record, frozen=True):
    id: str
    severity: Severity
    confidence: Confidence
    title: str
    gpus: tuple[int, ...] = ()
    bus_ids: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()
    retest: str | None = None  # the command that clears it, where it rests on p2ptui's own tests

    @property
    def kind(self) -> FindingKind:
        """The catalogue's entry for this id. An id that only another release knows gets one that claims nothing."""
        return KINDS.get(self.id) or FindingKind(self.id, None)
