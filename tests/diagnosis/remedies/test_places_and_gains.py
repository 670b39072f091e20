"""A step at a card says where that is, and a fix says what it should gain."""

import pytest

from p2ptui.diagnosis.analysis import analyse
from p2ptui.model.base import GIB, MIB
from p2ptui.model.findings import Gain
from tests.support.commands import run_cli, run_json
from tests.support.snapshots import (
    GPU0,
    PORT,
    device,
    findings,
    gpus,
    host,
    host_rates,
    link,
    load,
    measured,
    refused,
    result,
)

NARROW = link(GPU0, width=4), link(PORT, width=4), load(4, 4)
GEFORCE = gpus(name="NVIDIA GeForce RTX 3090", memory_bytes=24 * GIB, compute_capability=(8, 6)), refused("CNS")


def step(found, words):
    return next((remedy for remedy in found.remedies if words in remedy.action), None)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"slot": "7", "serial": "0132"}, "GPU0 is in slot 7, serial 0132"),
        ({"slot": "PCIe Slot 3", "serial": None}, "GPU0 is in PCIe Slot 3"),
        ({"module": 6, "serial": "0132"}, "GPU0 is module 6, serial 0132"),
        ({"slot": None, "serial": None}, "GPU0 is in an unknown slot at 18:00.0"),
    ],
)
def test_a_step_at_the_card_names_its_place_and_one_in_the_bios_does_not(fields, words):
    found = findings(*NARROW, gpus(0, **fields))["link-narrow"]
    assert step(found, "Reseat").action.endswith(words)
    assert "GPU0" not in step(found, "bifurcation").action


@pytest.mark.parametrize(
    ("change", "is_offered"),
    [
        (host(), True),
        (gpus(virtualization="passthrough"), False),
        (gpus(name="NVIDIA A100-SXM4-80GB"), False),
        (gpus(1, compute_capability=(7, 5)), False),
        (link(PORT, width=4, max_width=4), False),
    ],
    ids=["two like cards", "a guest", "modules", "unlike cards", "a port with no more lanes"],
)
def test_a_swap_is_suggested_only_where_it_can_settle_something(change, is_offered):
    assert bool(step(findings(*NARROW, change)["link-narrow"], "swap GPU0 with GPU1")) == is_offered


@pytest.mark.parametrize(
    ("changes", "gain"),
    [(host_rates(6.5), Gain(6.5, 26.0, True)), ([], Gain(7.2, 28.8, False))],
    ids=["measured", "by the link alone"],
)
def test_a_wider_link_should_scale_the_figure_and_only_fixes_say_so(changes, gain):
    found = findings(*NARROW, *changes)["link-narrow"]
    assert {remedy.gain for remedy in found.remedies if remedy.kind != "fix" or "swap" in remedy.action} == {None}
    assert step(found, "Reseat").gain == gain


def test_a_narrow_uplink_above_the_card_limits_what_is_promised():
    slow_uplink = link("0000:16:00.0", width=8, max_width=8), link("0000:15:02.0", width=8, max_width=8)
    assert step(findings(*NARROW, *slow_uplink)["link-narrow"], "Reseat").gain.after_gbps == 14.4


@pytest.mark.parametrize(
    ("bar1_bytes", "iommu", "are_met"),
    [(32 * GIB, "identity", [True, True]), (256 * MIB, "DMA-FQ", [False, False]), (None, None, [None, None])],
)
def test_a_patched_driver_comes_with_its_prerequisites(bar1_bytes, iommu, are_met):
    modes = (device(bus_id, iommu=iommu) for bus_id in (GPU0, "0000:19:00.0"))
    patch = step(findings(*GEFORCE, gpus(bar1_bytes=bar1_bytes), *modes)["geforce-no-p2p"], "P2P patch")
    assert [need.is_met for need in patch.needs] == are_met
    assert any("nothing" in each.text for each in patch.published)


@pytest.mark.parametrize(
    "change", [gpus(name="NVIDIA GeForce RTX 2080 Ti"), host(os="windows"), gpus(virtualization="passthrough")]
)
def test_no_patch_is_offered_where_none_can_work(change):
    assert not step(findings(*GEFORCE, change)["geforce-no-p2p"], "P2P patch")


def test_a_desktop_pair_in_x8_slots_is_healthy_and_each_upgrade_has_its_worth(capsys):
    code, snapshot = run_json(capsys, "check", "--demo", "3090-x8-slots", "--strict")
    upgrades = {f["id"]: r for f in snapshot["findings"] for r in f["remedies"] if r["published"]}
    gains = {id: (remedy["gain"]["now_gbps"], remedy["gain"]["after_gbps"]) for id, remedy in upgrades.items()}
    assert (code, snapshot["status"]) == (0, "healthy")
    assert gains == {"link-narrow": (13.8, 27.6), "nvlink-bridge-needed": (13.4, 45.0), "geforce-no-p2p": (13.4, 14.4)}


def test_no_gain_counts_on_lanes_or_on_p2p_that_the_fix_does_not_bring(capsys):
    def gains(demo, id):
        found = {each["id"]: each for each in run_json(capsys, "check", "--demo", demo)[1]["findings"]}
        return {remedy["gain"]["after_gbps"] for remedy in found[id]["remedies"] if remedy["gain"]}

    assert (gains("a5000-cns", "chipset-unsupported"), gains("4090-zeros", "p2p-corrupt")) == ({7.2}, set())


def test_a_card_that_corrupts_all_its_pairs_is_named():
    snapshot = gpus(2, slot="5")(measured("l40s-x10", lambda src, dst: 25))
    for other in (0, 1, 3):
        snapshot = result("corrupt", src=2, dst=other)(snapshot)
    found = analyse(snapshot).snapshot.findings[0]
    assert ("GPU2 is in slot 5" in step(found, "reseat").action, bool(step(found, "swap GPU2"))) == (True, True)


@pytest.mark.parametrize(
    ("demo", "text"),
    [
        ("rtxpro6000-nccl-hang", "should give P2P at 60.2 GB/s, against 55.4 through the host"),
        ("bad-riser", "should go from 6.9 to 27.6 GB/s"),
    ],
)
def test_a_fix_for_broken_p2p_does_not_read_as_a_matter_of_speed(capsys, demo, text):
    assert text in " ".join(run_cli(capsys, "check", "--demo", demo)[1].split())
