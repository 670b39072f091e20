"""Lanes that a board shares by design are not taken for a fault."""

import pytest

from p2ptui.diagnosis.analysis import analyse
from p2ptui.diagnosis.verdicts import verdict
from tests.support.commands import run_json
from tests.support.snapshots import GPU0, PORT, changed, findings, gpus, host_rates, link, load


def in_a_slot(lanes, of_the_port):
    return link(GPU0, width=lanes), link(PORT, width=lanes, max_width=of_the_port), load(4, lanes)


@pytest.mark.parametrize(
    ("lanes", "of_the_port", "is_shared", "reseats"),
    [(8, 8, True, False), (8, 16, False, True), (4, 8, False, True), (4, 4, False, False)],
)
def test_only_lanes_that_the_port_offers_can_be_won_by_reseating(lanes, of_the_port, is_shared, reseats):
    found = findings(*in_a_slot(lanes, of_the_port))["link-narrow"]
    assert ("how the board shares them" in found.title) == is_shared
    assert any("Reseat" in remedy.action for remedy in found.remedies) == reseats


def test_a_module_has_no_slot_to_share():
    assert "only 8 of 16" in findings(*in_a_slot(8, 8), gpus(name="NVIDIA A100-SXM4-80GB"))["link-narrow"].title


def test_a_shared_slot_says_what_it_costs_and_its_rate_is_normal():
    facts = analyse(changed(*in_a_slot(8, 8), *host_rates(13.2)))
    assert "about 14.4 GB/s instead of 28.8" in facts.snapshot.findings[0].evidence[0]
    assert "13.2 GB/s, which is normal" in verdict(facts, 0, "host")


@pytest.mark.parametrize(("most_lanes", "is_shared"), [(8, True), (16, False)])
def test_nvidia_smis_rows_show_a_shared_slot_by_their_maximum(capsys, tmp_path, most_lanes, is_shared):
    rows = (f"{index}, NVIDIA GeForce RTX 3090, 8, {most_lanes}\n" for index in (0, 1))
    (tmp_path / "q.csv").write_text("index, name, pcie.link.width.current, pcie.link.width.max\n" + "".join(rows))
    (found,) = (f for f in run_json(capsys, "report", tmp_path / "q.csv")[1]["findings"] if f["id"] == "link-narrow")
    assert ("how the board shares them" in found["title"], found["severity"] == "info") == (is_shared, is_shared)


@pytest.mark.parametrize(("demo", "can_be_moved"), [("dgx1-v100", False), ("1080ti-x8", True)])
def test_a_shared_uplink_is_a_warning_only_for_cards_that_can_be_moved(capsys, demo, can_be_moved):
    snapshot = run_json(capsys, "check", "--demo", demo, "--together")[1]
    found = next(each for each in snapshot["findings"] if each["id"] == "shared-uplink")
    assert any("Sharing explains a slowdown" in line for line in found["evidence"])
    assert found["severity"] == ("warning" if can_be_moved else "info")
    assert any("Spread the cards" in remedy["action"] for remedy in found["remedies"]) == can_be_moved


def test_a_warning_names_only_the_uplinks_that_were_crowded(capsys):
    snapshot = run_json(capsys, "check", "--demo", "1080ti-x8", "--together", "--quick", "--gpus", "0,1")[1]
    found = next(each for each in snapshot["findings"] if each["id"] == "shared-uplink")
    assert (found["severity"], found["gpus"]) == ("warning", [0, 1, 2, 3])
