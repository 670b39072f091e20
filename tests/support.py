"""Machines, engines and interfaces that many tests share."""

import asyncio
import json
import time
from collections import Counter
from functools import cache

from msgspec.structs import replace

from p2ptui.cli.main import main
from p2ptui.jobs.engine import Engine
from p2ptui.jobs.protocol import Placement, Setup
from p2ptui.jobs.simulated import SimulatedDriver
from p2ptui.jobs.world import build_world
from p2ptui.report.lines import text_of
from p2ptui.sources.demo import scenario as scenarios
from p2ptui.sources.demo.build import build_machine

HEALTHY_PAIR = replace(scenarios.load("flaky-memory"), faults=())


@cache
def demo_machine(name):
    return build_machine(name, scenarios.load(name))


def setup_of(scenario):
    machine = build_machine("test", scenario)
    return Setup(tuple(Placement(gpu.index, gpu.bus_id) for gpu in machine.gpus), build_world(scenario, machine))


class Spy:
    """Counts a Driver's calls, and lets a test put its own function in place of one."""

    def __init__(self, driver):
        self.driver, self.calls = driver, Counter()

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            return getattr(self.driver, name)(*arguments)

        return call


def simulated_engine(scenario=HEALTHY_PAIR, **changes):
    setup = setup_of(replace(scenario, **changes))
    spy = Spy(SimulatedDriver(setup.world))
    return Engine(spy, setup.gpus, lambda progress: None), spy


def run_cli(capsys, *arguments):
    try:
        code = main([str(argument) for argument in arguments])
    except SystemExit as exit:
        code = exit.code
    captured = capsys.readouterr()
    return code, captured.out, captured.err


def run_json(capsys, *arguments):
    code, out, _ = run_cli(capsys, *arguments, "--json")
    return code, json.loads(out)


def pane_text(pane):
    """With its wrapping undone."""
    return " ".join(" ".join(map(text_of, pane.lines)).split())


def eventually(condition, timeout_s=10):
    end_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < end_s
        time.sleep(0.01)


async def until(pilot, condition, timeout_s=40):
    end_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < end_s, "the interface never reached the state"
        await asyncio.sleep(0.02)
    await pilot.pause()


async def ready(pilot):
    await until(pilot, lambda: pilot.app.session and pilot.app.session.facts)
    await until(pilot, lambda: all(pane.size.width for pane in pilot.app.screen.query("Canvas") if pane.is_on_screen))
    await pilot.pause(0.1)
    return pilot.app.screen


async def press_and_finish(pilot, *keys):
    await pilot.press(*keys)
    await until(pilot, lambda: not pilot.app.session.is_busy)
