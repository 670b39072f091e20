"""What a link can carry, in GB/s in one direction."""

from p2ptui.model.machine import Gpu

_LANE_GBPS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563, 7: 15.125}
_PACKET_OVERHEAD_BYTES = 24
SMALLEST_PAYLOAD_BYTES = 128
# The share of NVLink's nominal rate that copy engines reach in published measurements.
NVLINK_EFFICIENCY = (0.8, 0.95)


def line_gbps(generation: int, width: int) -> float:
    return _LANE_GBPS[generation] * width


def payload_gbps(generation: int, width: int, max_payload_bytes: int = SMALLEST_PAYLOAD_BYTES) -> float:
    return line_gbps(generation, width) * max_payload_bytes / (max_payload_bytes + _PACKET_OVERHEAD_BYTES)


def nvlink_gbps(gpu: Gpu) -> float | None:
    """The rate of one NVLink: as reported, else by the GPU's generation."""
    if reported := [link.gbps for link in gpu.nvlinks or () if link.active and link.gbps]:
        return min(reported)
    if gpu.compute_capability is None:
        return None
    if gpu.compute_capability == (8, 6):
        return 14.06
    return {6: 20.0, 7: 25.0, 8: 25.0, 9: 25.0, 10: 50.0}.get(gpu.compute_capability[0])
