"""A problem is gone only if the later snapshot could have shown it."""

import pytest
from msgspec.structs import replace

from p2ptui.diagnosis.analysis import analyse
from p2ptui.model.machine import Process
from p2ptui.model.pci import LinkLoad
from p2ptui.model.snapshot import encode
from p2ptui.report.compare.diff import compare
from tests.support.commands import run_cli
from tests.support.snapshots import (
    GPU0,
    PORT,
    ROOT_PORT,
    UPLINK,
    VERIFIED,
    changed,
    clue,
    crash,
    device,
    gpus,
    host,
    host_rates,
    load,
    measured,
    refused,
    result,
)

CORRUPT = result("corrupt")


def summary(before, after):
    return compare(analyse(changed(*before)), analyse(changed(*after))).summary


@pytest.mark.parametrize(
    ("id", "problem", "blind", "mended"),
    [
        ("p2p-corrupt", [CORRUPT], [result("pass", size_bytes=4096)], [result("pass")]),
        ("p2p-corrupt", [CORRUPT], [result("pass", quick=True)], [refused("TNS"), result("pass", "staged")]),
        (
            "p2p-corrupt",
            [result("corrupt", mode="soak", checked_bytes=9)],
            VERIFIED,
            [result("pass", mode="soak", checked_bytes=9)],
        ),
        ("p2p-corrupt", [result("corrupt", tool="simpleP2P")], [result("pass", tool="nvbandwidth")], VERIFIED),
        ("acs-redirect", [device(PORT, acs="redirecting")], [device(PORT, acs="unreadable")], []),
        ("iommu-translating", [device(GPU0, iommu="DMA")], [device(GPU0, iommu=None)], []),
        (
            "link-narrow",
            [load(4, 4)],
            [],
            [lambda s: replace(s, loads=(LinkLoad(GPU0, 4, 16), LinkLoad(UPLINK, 4, 16)))],
        ),
        ("p2p-slow", [result("pass", gbps=2)], [], [result("pass", gbps=27)]),
        ("p2p-forced", [host(registry={"ForceP2P": "0x11"})], [host(registry=None)], []),
        ("run-interrupted", [crash()], [result("pass", "staged")], [result("pass")]),
    ],
)
def test_gone_or_only_out_of_sight(id, problem, blind, mended):
    assert f"no longer seen, but not retested ({id})" in summary(problem, blind)
    assert f"gone ({id})" in summary(problem, mended)


def test_a_suspected_cause_is_not_gone_while_its_symptom_is_untested():
    redirect = device(ROOT_PORT, acs="redirecting")
    assert "not retested (acs-redirect, p2p-corrupt)" in summary([redirect, CORRUPT], [redirect])


def test_a_gpu_that_slowed_down_leads_and_both_dates_are_shown(capsys, tmp_path):
    for name, at, lost in (("before", 86400, 0), ("after", 2 * 86400, 110)):
        snapshot = measured("hgx-h100", lambda a, b, lost=lost: 55 if "host" in (a, b) else 370 - lost * (3 in (a, b)))
        (tmp_path / name).write_text(encode(replace(snapshot, taken_at=at)))
    out = run_cli(capsys, "diff", tmp_path / "before", tmp_path / "after")[1]
    assert out.startswith("SIMULATED  GPU3 slowed down: 56 figures fell, typically by 30%.")
    assert "Before  1970-01-02 00:00 UTC, healthy" in out
    assert "After   1970-01-03 00:00 UTC, warning" in out


def test_figures_of_unlike_depth_are_said_not_to_be_compared():
    comparison = compare(*(analyse(changed(result("pass", gbps=27, quick=quick))) for quick in (False, True)))
    assert "Bandwidth was not compared" in comparison.notes[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (host_rates(27, 18), host_rates(27, 18)[2:]),
        (host_rates(5, 5), [*host_rates(5, 5), gpus(processes=(Process(1),))]),
        ([result("pass", gbps=2)], [result("pass", "kernel-read", gbps=27)]),
        ([result("pass", gbps=5)], [result("pass", gbps=5), lambda s: replace(s, devices=())]),
        ([device(GPU0, aer_errors=3, aer_uncorrected_errors=3)], [device(GPU0, aer_errors=None)]),
    ],
    ids=["no sibling", "busy", "another route", "no tree", "no counter"],
)
def test_losing_the_yardstick_is_no_cure(before, after):
    assert summary(before, after).startswith("1 problem no longer seen, but not retested")


def test_an_older_pass_or_another_machines_clears_nothing():
    failure = result("corrupt", finished_at=100)
    elsewhere = host(name="other"), gpus(uuid="GPU-other")
    assert "gone" in summary([failure], [result("pass", finished_at=200)])
    assert "not retested" in summary([failure], [result("pass", finished_at=50)])
    assert "not retested" in summary([failure], [result("pass", finished_at=200), *elsewhere])


def test_a_fault_that_comes_and_goes_is_never_called_gone():
    assert summary([gpus(0, state="lost")], VERIFIED) == "1 problem not seen again (gpu-lost)."
    logged = [clue("iommu-fault", GPU0)]
    assert "not seen again (iommu-fault)" in summary(logged, [])
    assert "not retested (iommu-fault)" in summary(logged, [host(kernel_log_read=False)])
