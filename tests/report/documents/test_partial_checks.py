"""A check that left something out says so where its verdict is read."""

import pytest

from tests.support.commands import run_cli, run_json


@pytest.mark.parametrize(
    ("options", "is_partial"),
    [(["--pair", "0,1"], True), (["--size", "64KiB"], True), (["--quick"], False), ([], False)],
    ids=["one pair", "small copies", "quick", "whole"],
)
@pytest.mark.parametrize(("form", "word"), [("--ticket", "PARTLY TESTED: "), ("--markdown", "**Partly tested: ")])
def test_a_document_for_others_is_healthy_only_after_a_whole_check(capsys, options, is_partial, form, word):
    code, text, _ = run_cli(capsys, "check", "--demo", "3090-x8-slots", form, *options)
    opening = "\n".join(text.splitlines()[:3])
    assert (code, word in opening, "healthy:" in opening.lower()) == (0, is_partial, not is_partial)


def test_small_copies_that_miss_a_slow_gpu_do_not_vouch_for_its_speed(capsys):
    snapshot = run_json(capsys, "check", "--demo", "nvlink-degraded", "--gpus", "2-4", "--size", "16MiB")[1]
    assert all("speed is not judged with copies under 32 MiB" in snapshot[key] for key in ("headline", "coverage"))
