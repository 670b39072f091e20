"""The rows of NCCL's runs in a report."""

import pytest

from tests.support.commands import run_cli


@pytest.mark.parametrize(("demo", "is_low"), [("nvlink-degraded", True), ("hgx-h100", False)])
def test_a_tick_beside_a_higher_published_figure_is_explained(capsys, demo, is_low):
    text = run_cli(capsys, "check", "--nccl", "--quick", "--demo", demo)[1]
    assert "✓ default" in text
    assert ("though not low enough for a warning" in text) == is_low
