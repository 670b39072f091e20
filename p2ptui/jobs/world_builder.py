"""From a scenario to the simulator's world. It stands apart so that the worker need not import networkx."""

from p2ptui.jobs.world import SimulatedGpu, Wire, World
from p2ptui.model.machine import Machine
from p2ptui.sources.demo.scenario import Scenario
from p2ptui.topology.rates import payload_gbps
from p2ptui.topology.tree import Tree

_EFFICIENCY = 0.96  # acknowledgements and flow control take the rest


def build_world(scenario: Scenario, machine: Machine, pace_s: float = 0.0) -> World:
    tree = Tree(machine)
    gpus = []
    for gpu in machine.gpus:
        way = []
        for hop in tree.way(gpu.index):
            riser = scenario.riser
            narrows = riser and riser.gpu == gpu.index and hop.device.bus_id == gpu.bus_id
            width = riser.loaded_width if riser and narrows else hop.width
            gbps = payload_gbps(hop.max_generation or 1, width or 1, scenario.max_payload_bytes)
            way.append(Wire(hop.device.bus_id, _EFFICIENCY * gbps))
        gpus.append(SimulatedGpu(gpu.bus_id or "", gpu.socket or 0, tuple(way)))
    permitted = frozenset((pair.a, pair.b) for pair in machine.pairs if pair.permitted)
    nvlinks = tuple((pair.a, pair.b, pair.nvlinks) for pair in machine.pairs if pair.nvlinks)
    return World(scenario, tuple(gpus), permitted, nvlinks, pace_s)
