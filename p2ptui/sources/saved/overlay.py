"""Add saved evidence to a machine that is already known. It fills gaps, and never overrides a reading."""

from typing import TypeVar

from msgspec.structs import asdict, replace

from p2ptui.model.base import HOST, Endpoint, Record
from p2ptui.model.pci import Device
from p2ptui.model.snapshot import Snapshot

Filled = TypeVar("Filled", bound=Record)


def overlay(base: Snapshot, saved: Snapshot) -> Snapshot:
    extra = {device.bus_id: device for device in saved.devices}
    ours = {gpu.bus_id for gpu in base.gpus}
    theirs = {gpu.bus_id for gpu in saved.gpus if gpu.bus_id}
    unlike = [
        d.bus_id for d in base.devices if d.device_id and extra.get(d.bus_id, d).device_id not in (None, d.device_id)
    ]
    if unlike or (theirs and not theirs & ours):
        why = f"{unlike[0]} is another device there" if unlike else "none of its GPUs has an address of this one's"
        return replace(
            base, notes=(*base.notes, f"The added output looks like a different machine, and was left out: {why}.")
        )
    by_address = {gpu.bus_id: gpu.index for gpu in base.gpus if gpu.bus_id}
    indices = {gpu.index for gpu in base.gpus}
    renumbered: dict[Endpoint, Endpoint] = {HOST: HOST}
    for gpu in saved.gpus:
        if (index := by_address.get(gpu.bus_id) if gpu.bus_id else gpu.index) in indices and index is not None:
            renumbered[gpu.index] = index
    results = [
        replace(result, src=renumbered[result.src], dst=renumbered[result.dst])
        for result in saved.results
        if result.src in renumbered and result.dst in renumbered
    ]
    assumed = ["The added figures come without addresses, so the join is assumed."] if results and not theirs else []
    return replace(
        base,
        host=replace(base.host, cmdline=base.host.cmdline or saved.host.cmdline),
        devices=tuple(_completed(device, extra.get(device.bus_id)) for device in base.devices),
        clues=tuple(dict.fromkeys((*base.clues, *saved.clues))),
        results=(*base.results, *results),
        notes=(*base.notes, *saved.notes, *assumed),
    )


def _gaps_filled(known: Filled, other: Filled, fields: tuple[str, ...]) -> Filled:
    return replace(
        known,
        **{name: value for name, value in asdict(other).items() if name in fields and getattr(known, name) is None},
    )


def _completed(device: Device, saved: Device | None) -> Device:
    if saved is None:
        return device
    device = _gaps_filled(device, saved, ("name", "port_type", "max_payload_bytes", "relaxed_ordering", "iommu"))
    link = _gaps_filled(device.link, saved.link, ("max_generation", "max_width", "design_generation"))
    return replace(device, link=link, acs=saved.acs if device.acs == "unreadable" else device.acs)
