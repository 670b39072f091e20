"""Journeys by keyboard. Set UPDATE_SCREENS=1 to rewrite the stored screens."""

import os
import threading
from importlib.resources import files
from pathlib import Path

import pytest
from msgspec.structs import replace

from p2ptui.model.history import Interruption
from p2ptui.report.lines import text_of
from p2ptui.rig.error_log import log_path
from p2ptui.rig.rig import Rig
from p2ptui.sources.demo.scenario import Branch, Fault
from p2ptui.sources.demo.source import DemoSource
from p2ptui.sources.saved.reader import read_files
from p2ptui.ui.app import P2ptuiApp
from p2ptui.ui.dialogs.manual import PAGES
from tests.support.kept_host import KeptHost
from tests.support.machines import HEALTHY_PAIR
from tests.support.pilot import SMALL, appears, healthy, pane_text, press_and_finish, running, until, visible

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "demo", "size", "keys"),
    [
        ("16-gpus-80x24", "dgx2-v100", SMALL, ["tab"]),
        ("tree-80x24", "k80-corrupt", SMALL, ["space"]),
        ("findings-80x24", "a5000-cns", SMALL, ["f", "j"]),
        ("wide", "dgx1-v100", (140, 36), ["l", "l"]),
    ],
)
async def test_stored_screens(name, demo, size, keys):
    async with running(demo, size) as (pilot, _):
        await until(pilot, lambda: pilot.app.session.view.usages)
        await pilot.press(*keys)
        await pilot.pause(0.1)
        path = HERE / "screens" / f"{name}.txt"
        if os.environ.get("UPDATE_SCREENS"):
            path.write_text(visible(pilot) + "\n")
        assert visible(pilot) + "\n" == path.read_text()


async def test_the_cursor_picks_a_pair_and_lights_its_path():
    async with running() as (pilot, screen):

        def lit():
            return " ".join(text_of(screen.tree_pane.lines[row]) for row in screen.tree_pane.lit_rows)

        assert "a to test every link" in pane_text(screen.headline)
        assert ("GPU1" in lit(), "root port" in lit()) == (True, False)
        await pilot.press("l", "right", "j")
        assert screen.matrix.cursor == (1, 3)
        assert (lit().count("root port"), "GPU0" in lit()) == (2, False)
        assert "GPU1 ↔ GPU3" in pane_text(screen.status_bar)
        for layer, cell in (("permitted", "TNS"), ("verified", "~"), ("GB/s", "~"), ("path", "SYS")):
            await pilot.press("m")
            row = text_of(screen.matrix.lines[screen.matrix._view.place(1, 3).y])
            assert (screen.matrix.shown_layer, row.split()[-2]) == (layer, cell)


async def test_peer_access_and_copies_off_and_on():
    async with running() as (pilot, screen):
        await press_and_finish(pilot, "c")
        await press_and_finish(pilot, "E")
        assert pilot.app.session.view.access == {(0, 1)}
        await press_and_finish(pilot, "e")
        for _ in range(4):
            await pilot.press("m")
            assert ["●" in text_of(screen.matrix.lines[screen.matrix._view.place(g, 0).y]) for g in (0, 1)] == [
                True,
                True,
            ]
        assert "own process only" in pane_text(screen.detail)
        await press_and_finish(pilot, "c")
        assert "access off: ✓ 12.0 GB/s │ on: ✗ all-ones" in pane_text(screen.detail)
        await press_and_finish(pilot, "e")
        assert pilot.app.session.view.access == set()


async def test_a_refused_pair_is_explained_and_measured_through_the_host():
    async with running("2080ti-x8") as (pilot, screen):
        await pilot.press("e")
        await appears(pilot, "Press v")
        assert not pilot.app.session.view.requests
        await press_and_finish(pilot, "v")
        assert "normal for these cards. Copies arrive intact through the host at 13.4 GB/s" in pane_text(screen.detail)


async def test_marks_win_and_mean_every_pair_among_them():
    async with running("1080ti-x8") as (pilot, screen):
        await pilot.press("shift+tab", "j", "space", "j", "space", "j", "space")
        assert "3 pairs among GPUs 1-3" in pane_text(screen.status_bar)
        await press_and_finish(pilot, "v")
        assert screen.session.view.snapshot.cliques.verified == ((1, 2, 3),)
        await pilot.press("tab")
        assert "by copy size" in pane_text(screen.detail)
        await press_and_finish(pilot, "t")
        assert "uplink 18:00.0" in pane_text(screen.jobs)
        await pilot.press("p")
        await appears(pilot, "GPUs 1-3: a verified clique")
        await pilot.press("y")
        assert pilot.app.clipboard.startswith("CUDA_VISIBLE_DEVICES=GPU-")


async def test_findings_light_their_ports_and_copy_a_remedy(tmp_path):
    async with running() as (pilot, screen):
        await press_and_finish(pilot, "a")
        assert "Direct copies return all ones; through the host they are clean" in pane_text(screen.detail)
        assert "export NCCL_P2P_DISABLE=1" in pane_text(screen.detail)
        await pilot.press("f", "down")
        assert screen.findings.subject.id == "acs-redirect"
        assert ["ACS!" in text_of(screen.tree_pane.lines[row]) for row in screen.tree_pane.lit_rows] == [True] * 4
        assert sum("faded" in span.role for row in screen.matrix.lines for span in row if span.text.strip()) >= 20
        await pilot.press("4")
        assert pilot.app.clipboard.startswith("sudo setpci -s 0000:0c:08.0")
        await appears(pilot, "Sent to the clipboard")
        assert (tmp_path / "state/p2ptui/copied.txt").read_text().strip() == pilot.app.clipboard


async def test_options_soak_and_cancel():
    async with running(healthy()) as (pilot, screen):
        await pilot.press("o", "x", "enter")
        await appears(pilot, "'x' is not a size")
        await pilot.press("backspace", *"1MiB", "tab", *"copy-pull", "enter")
        await pilot.press("s", "v")
        await appears(pilot, " checked ")
        assert "x cancel" in visible(pilot)
        await pilot.press("x")
        assert pane_text(screen.jobs).count("cancelled") == 2
        await press_and_finish(pilot, "v")
        assert {(r.route, r.size_bytes) for r in screen.session.view.snapshot.results} == {("copy-pull", 1 << 20)}


async def test_it_asks_before_disturbing_others_and_once_before_a_likely_hang():
    async with running(healthy(busy_gpus=(0,))) as (pilot, screen):
        await pilot.press("c")
        await appears(pilot, "in use by python")
        await press_and_finish(pilot, "n")
        assert not screen.session.view.snapshot.results
    async with running(healthy(iommu="DMA", faults=(Fault("hang", "peer", every=3),))) as (pilot, screen):
        await pilot.press("c")
        await appears(pilot, "A hang is likely")
        await press_and_finish(pilot, "y")
        await press_and_finish(pilot, "e")
        await press_and_finish(pilot, "c")
        assert "never finish" in pane_text(screen.detail)


async def test_the_watch_settles_idle_against_slow_and_pauses_only_the_display(monkeypatch):
    monkeypatch.setattr("p2ptui.jobs.plan._LOAD_S", 0.6)
    async with running("bad-riser", SMALL) as (pilot, _):
        await pilot.press("w", "j", "j")
        await appears(pilot, "GPU2: probably idle")
        await pilot.press("space")
        frozen = pane_text(pilot.app.screen.links)
        await press_and_finish(pilot, "v")
        assert pane_text(pilot.app.screen.links) == frozen
        await pilot.press("space")
        await appears(pilot, "GPU2: narrow under load (Gen4 x4)")
        assert "GPU2's link fell from x16 to x4 under load" in pane_text(pilot.app.screen.events)
        await pilot.press("escape", "f")
        await appears(pilot, "a link is gathering errors")


async def test_a_lost_gpu_shows_by_itself():
    async with running("gpu-lost") as (pilot, screen):
        await appears(pilot, "✗ LOST")
        await until(pilot, lambda: screen.session.view.snapshot.events)
        assert [event.kind for event in screen.session.view.snapshot.events] == ["xid", "gpu-lost"]


async def test_a_stuck_driver_call_freezes_no_key_and_old_values_say_so(monkeypatch):
    stuck = threading.Event()
    honest = DemoSource.sample
    monkeypatch.setattr(DemoSource, "sample", lambda self, extent: stuck.wait() and honest(self, extent))
    async with running() as (pilot, screen):
        await pilot.press("l")
        assert screen.matrix.cursor == (0, 2)
        await appears(pilot, "s OLD")
        stuck.set()
        await until(pilot, lambda: "OLD" not in visible(pilot))


@pytest.mark.parametrize("demo", [None, "a5000-cns", "hgx-h100", "dgx2-v100"])
@pytest.mark.slow
async def test_every_size_keeps_the_selection_and_the_way_out(demo):
    async with running(demo or healthy(branches=(Branch(1, 0),)), (200, 60), ascii_only=True) as (pilot, screen):
        await pilot.press(*["l"] * 3, "j")
        cursor = screen.matrix.cursor
        for size in (SMALL, (200, 60), (30, 8), SMALL):
            await pilot.resize_terminal(*size)
            await pilot.pause()
        for pane in ("detail", "jobs", "findings", "cliques", "tree", "matrix"):
            await pilot.press("tab")
            assert (screen.focused.id, screen.focused.display) == (pane, True)
            assert all(text in visible(pilot) for text in ("SIMULATED", "? help", "q quit"))
            assert visible(pilot).isascii()
        assert screen.matrix.cursor == cursor


async def test_the_mouse_works_too():
    async with running() as (pilot, screen):
        place = screen.matrix._view.place(1, 2)
        await pilot.click("#matrix", offset=(place.x + 2, place.y + 1))
        assert screen.matrix.cursor == (1, 2)


async def test_help_manual_and_palette():
    async with running(size=SMALL) as (pilot, screen):
        await pilot.press("question_mark", "G")
        await appears(pilot, "In findings: error, warning")
        await pilot.press("escape", "f1")
        await appears(pilot, f"guide-job · 1 of {len(PAGES)}")
        await pilot.press("left")
        await appears(pilot, "Architecture")
        await pilot.press("escape")
        commands = {command.title for command in pilot.app.get_system_commands(screen)}
        assert {"Verify (v)", "Together (t)", "One way (E)", "Watch (w)", "Manual (F1)", "Quit (q)"} <= commands
        await pilot.press("ctrl+p", *"layer")
        await appears(pilot, "Layer (m)")
        await pilot.press("enter")
        await until(pilot, lambda: screen.matrix.shown_layer == "permitted")
    assert set(PAGES) == {path.stem for path in Path(files("p2ptui") / "docs").glob("*.md")}


async def test_with_no_gpu_it_says_why_and_offers_the_demos():
    async with P2ptuiApp(None, "no NVIDIA driver was found").run_test(size=SMALL) as pilot:
        await appears(pilot, "no NVIDIA driver was found")
        await pilot.press("enter")
        await appears(pilot, "4 × Tesla K80")
        await pilot.press("d", "j", "enter")
        await appears(pilot, "3090-stale-handoff · 2 ×")


async def test_a_saved_snapshot_reopens_to_the_same_screen_with_jobs_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with running() as (pilot, screen):
        await press_and_finish(pilot, "v")
        await pilot.press("S", "S", "M")
        await until(pilot, lambda: len(list(tmp_path.glob("p2ptui-*"))) == 3)
        before = screen.matrix.lines, screen.detail.lines
        assert pilot.app.clipboard == next(tmp_path.glob("*.md")).read_text()
    first, _ = tmp_path.glob("*.json")
    async with running(Rig(read_files([str(first)]))) as (pilot, screen):
        await pilot.press("v", "w", "escape")
        assert (screen.matrix.lines, screen.detail.lines) == before
        assert "jobs and the watch are off" in visible(pilot)
        assert not pilot.app.session.view.requests


async def test_names_stay_text_and_an_input_without_gpus_opens(tmp_path):
    rig = healthy(card=replace(HEALTHY_PAIR.card, name="[/b] [red]X\x1b[2J"))
    rig.store.update(interruption=Interruption("GPU0 → GPU1 by kernel-write", 0, False))
    async with running(rig, (200, 44)) as (pilot, _):
        await appears(pilot, "The last run ended while testing GPU0 → GPU1 by kernel-write")
        await pilot.press("escape")
        await appears(pilot, "2 × [/b] [red]X\ufffd[2J")
        await appears(pilot, "GPU0 [/b] [")
    (tmp_path / "log").write_text("Error 802: system not yet initialized\n")
    async with running(Rig(read_files([str(tmp_path / "log")]))) as (pilot, _):
        await pilot.press("escape", "l", "j", "m", "p", "escape", "A", "escape", "shift+tab", "l", "space", "f")
        await appears(pilot, "fabric is not ready")


async def test_a_bug_in_the_interface_is_logged(monkeypatch):
    monkeypatch.setattr("p2ptui.ui.screens.main.MainScreen.action_layer", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with running() as (pilot, _):
            await pilot.press("m")
    assert "ZeroDivisionError" in log_path().read_text()


async def test_n_runs_nccl_on_the_marked_gpus_and_capital_a_says_what_to_set():
    async with running("rtxpro6000-nccl-hang") as (pilot, screen):
        await pilot.press("shift+tab", "space", "n")
        await appears(pilot, "NCCL takes at least two GPUs")
        await pilot.press("escape")
        await press_and_finish(pilot, "n")
        assert "hang at 16 KiB" in pane_text(screen.jobs)
        await pilot.press("A")
        await appears(pilot, "export NCCL_P2P_DISABLE=1")
        await pilot.press("1")
        await until(pilot, lambda: pilot.app.clipboard == "export NCCL_P2P_DISABLE=1")


async def test_capital_t_runs_pytorch():
    async with running("rtxpro6000-nccl-hang") as (pilot, screen):
        await press_and_finish(pilot, "T")
        assert "tensor copy: passed" in pane_text(screen.jobs)
        assert "PyTorch's all-reduce hangs" in pane_text(screen.headline)


async def test_testing_everything_is_kept_as_a_check_and_capital_p_writes_the_ticket(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host = KeptHost(capsys, tmp_path, replace(HEALTHY_PAIR, faults=(Fault("zeros", "peer"),)))
    async with running(host._open()) as (pilot, _):
        await press_and_finish(pilot, "a")
        await pilot.press("P")
        await until(pilot, lambda: "To confirm" in pilot.app.clipboard and list(tmp_path.glob("p2ptui-*.txt")))
    host.scenario, host.boot_id = HEALTHY_PAIR, "second"
    async with running(host._open()) as (pilot, screen):
        await press_and_finish(pilot, "a")
        assert "Fixed since" in pane_text(screen.headline)
        await pilot.press("H")
        await appears(pilot, "reboot")
