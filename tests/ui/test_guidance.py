"""The screen never calls a host sound too early, and its keys lead to the right action."""

import re

import pytest
from msgspec.structs import replace
from textual.events import Paste

from p2ptui.model.asking import ASK_ON_LINUX
from p2ptui.model.routes import REQUIRED_ROUTES
from p2ptui.report.lines import text_of
from p2ptui.rig.rig import Rig
from p2ptui.sources.demo import scenario
from p2ptui.sources.saved.reader import read_files
from p2ptui.ui.app import P2ptuiApp
from tests.support.kept_host import KeptHost
from tests.support.pilot import SMALL, appears, healthy, pane_text, press_and_finish, running, until, visible
from tests.support.places import SAMPLES_FOLDER

LARGE = (160, 48)
LISTING = """\
GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-00000000-1111-2222-3333-444444444444)
GPU 1: NVIDIA GeForce RTX 4090 (UUID: GPU-00000001-1111-2222-3333-444444444444)
"""


def offered_key(screen):
    return re.search(r"Press (\w)", pane_text(screen.headline))[1]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("demo", "keys", "cause", "action"),
    [
        ("bad-riser", "af", "a riser or poor contact", "Reseat the card and its riser"),
        pytest.param(
            "switch-write-collapse", "arf", "48 of 56 writes got", "NCCL_P2P_LEVEL=PXB", marks=pytest.mark.slow
        ),
    ],
)
async def test_the_first_key_on_offer_leads_step_by_step_to_the_action(demo, keys, cause, action, size):
    async with running(demo, size) as (pilot, screen):
        for key in keys:
            assert offered_key(screen) == key
            assert f" {key} " in pane_text(screen.footer)
            await pilot.press(key)
            await until(pilot, lambda: not screen.session.view.is_busy, timeout_s=300)
        await appears(pilot, action)
        assert cause in pane_text(screen.detail).partition("What to do")[0]


async def test_after_a_it_names_what_has_not_run_and_r_runs_only_that():
    async with running(healthy()) as (pilot, screen):
        await press_and_finish(pilot, "a")
        assert "Press r to run the rest: NCCL (n), all at once (t), PyTorch (T)." in pane_text(screen.headline)
        await press_and_finish(pilot, "t")
        assert "the rest: NCCL (n), PyTorch (T)." in pane_text(screen.headline)
        results = screen.session.view.snapshot.results
        await press_and_finish(pilot, "r")
        snapshot = screen.session.view.snapshot
        assert (snapshot.status, snapshot.not_run, snapshot.results) == ("healthy", (), results)
        assert "Press" not in pane_text(screen.headline)


async def test_r_on_an_untested_host_is_the_whole_of_check_all():
    async with running("rtxpro6000-nccl-hang") as (pilot, screen):
        await press_and_finish(pilot, "r")
        snapshot = screen.session.view.snapshot
        assert {result.mode for result in snapshot.results} >= {"alone", "together"}
        assert (snapshot.status, snapshot.not_run) == ("failed", ())


@pytest.mark.parametrize("key", ["v", "c", "t"])
async def test_a_few_passes_are_not_healthy_and_r_then_tests_the_links_too(key):
    async with running("rtxpro6000-nccl-hang") as (pilot, screen):
        await pilot.press("l")  # to a host link
        await press_and_finish(pilot, key)
        assert pane_text(screen.headline).startswith("◐ PARTLY TESTED No fault so far: 0 of 1 pair verified")
        assert offered_key(screen) == "a"
        await press_and_finish(pilot, "r")
        assert "vmm-write" in pane_text(screen.headline)


async def test_plain_routes_alone_are_not_a_full_test():
    async with running("rtxpro6000-nccl-hang") as (pilot, screen):
        screen.session.options = replace(screen.session.options, routes=REQUIRED_ROUTES)
        await press_and_finish(pilot, "a")
        assert "PARTLY TESTED" in pane_text(screen.headline)
        await press_and_finish(pilot, "r")
        assert "vmm-write" in pane_text(screen.headline)


@pytest.mark.parametrize("demo", ["3090-x8-slots", "dgx1-v100"])
async def test_hosts_with_refused_pairs_become_healthy_too(demo):
    async with running(demo) as (pilot, screen):
        await press_and_finish(pilot, "a")
        assert pane_text(screen.headline).startswith("✓ HEALTHY")


async def test_a_row_with_no_gpu_of_ours_tests_nothing():
    async with running("rented-4090-x4", SMALL) as (pilot, screen):
        while "not yours" not in text_of(screen.tree_pane.row.spans):
            await pilot.press("j")
        await pilot.press("v", "c", "s", "e")
        assert (screen.session.view.requests, "Target none" in pane_text(screen.status_bar)) == ((), True)


async def test_no_all_clear_shows_while_tests_run():
    async with running(healthy(), SMALL) as (pilot, screen):
        await press_and_finish(pilot, "a")
        assert "HEALTHY" in visible(pilot)
        await pilot.press("s")
        await until(pilot, lambda: re.search(r"\d%, about \d+ s left", pane_text(screen.status_bar)))
        assert ("HEALTHY" in visible(pilot), "TESTING" in visible(pilot)) == (False, True)
        await pilot.press("w")
        await appears(pilot, "TESTING")
        await press_and_finish(pilot, "x")
        await appears(pilot, "HEALTHY")


async def test_a_pass_is_green_only_where_no_warning_is_about_its_gpus():
    async with running("bad-riser") as (pilot, screen):
        await press_and_finish(pilot, "a")
        assert pane_text(screen.status_bar).endswith("verify all ! done; see the warning")
        screen.matrix.select((0, 1))
        await press_and_finish(pilot, "v")
        assert re.search(r"verify GPU0 ↔ GPU1 ✓ \d+ tests passed", pane_text(screen.status_bar))


async def test_a_measured_pair_has_one_figure_and_one_yardstick_above_its_table():
    async with running("bad-riser") as (pilot, screen):
        await press_and_finish(pilot, "a")
        above = pane_text(screen.detail).partition("Latency")[0]
        assert set(re.findall(r"\d+\.\d", above)) == {"6.9", "26.3", "27.5"}


async def test_a_findings_cause_and_its_fix_come_with_it():
    async with running("k80-corrupt", SMALL) as (pilot, screen):
        await press_and_finish(pilot, "a")
        await pilot.press("f")
        assert re.match(r"✗ .* Suspect ACS redirects .* Fix .* What to do", pane_text(screen.detail))


async def test_v_follows_the_trees_cursor_to_a_gpu_and_to_a_branch():
    async with running("k80-corrupt", SMALL) as (pilot, screen):
        assert (screen.focused.id, "Target GPU0 ↔ GPU1" in visible(pilot)) == ("tree", True)
        await pilot.press("G")
        await press_and_finish(pilot, "v")
        assert {result.gpus for result in screen.session.view.snapshot.results} == {(3,)}
        while "switch" not in text_of(screen.tree_pane.row.spans):
            await pilot.press("k")
        assert "Target GPU2 ↔ GPU3" in visible(pilot)


async def test_notes_are_folded_until_enter_opens_them():
    async with running("1080ti-x8") as (pilot, screen):
        assert re.fullmatch(r"i The driver refuses .* \+ \d notes on what is normal here", pane_text(screen.findings))
        await pilot.press("f", "G")
        assert "normal power saving" in pane_text(screen.detail)
        await pilot.press("enter", "G")
        assert screen.findings.subject.id == "link-idle"


async def test_the_footer_has_a_few_keys_that_work_now_and_can_be_clicked():
    async with running("bad-riser", LARGE) as (pilot, screen):
        assert pane_text(screen.footer) == (
            "? help q quit a all links r all tests Tab next pane v verify m layer w watch"
        )
        await pilot.click("#footer", offset=(text_of(screen.footer.lines[0]).index("layer"), 0))
        await until(pilot, lambda: screen.matrix.shown_layer == "permitted")
    async with running(Rig(read_files([str(SAMPLES_FOLDER / "topo.txt")])), SMALL) as (pilot, screen):
        await pilot.click("#tabs", offset=(text_of(screen.query_one("#tabs").lines[0]).index("Pairs"), 0))
        await until(pilot, lambda: screen.pane == "matrix")
        assert pane_text(screen.footer) == "? help q quit f findings Tab next pane m layer d demos"


@pytest.mark.parametrize("demo", ["switch-write-collapse", "hgx-h100", "l40s-x10"])
async def test_the_first_small_screen_has_the_headline_and_every_gpu_of_the_tree(demo):
    async with running(demo, SMALL) as (pilot, screen):
        await until(pilot, lambda: screen.session.view.usages)
        rows = re.findall(r"GPU(\d+) .* 0% +0/\d+G +33°C", visible(pilot))
        assert (len(rows), "UNTESTED" in visible(pilot)) == (len(screen.session.view.snapshot.gpus), True)


async def test_right_brings_back_the_rows_that_a_small_tree_leaves_out():
    async with running("dgx1-v100", SMALL) as (pilot, screen):
        assert "mlx5" not in pane_text(screen.tree_pane)
        await pilot.press("right")
        assert "mlx5" in pane_text(screen.tree_pane)


async def test_a_busy_gpus_row_names_its_process_and_gives_way_where_room_is_short():
    async with running("flapping-link", LARGE) as (pilot, screen):
        await appears(pilot, "97% 41/48G 68°C python")
        await pilot.resize_terminal(112, 40)
        await until(pilot, lambda: "python" not in pane_text(screen.tree_pane))
        assert "97%" in pane_text(screen.tree_pane)


async def test_the_start_screen_groups_the_demos_and_opens_a_paste():
    async with P2ptuiApp(None, "no NVIDIA driver was found").run_test(size=SMALL) as pilot:
        await appears(pilot, "Why does my job hang or give garbage? │ │ k80-corrupt")
        pilot.app.post_message(Paste("[b]dear diary"))
        await appears(pilot, "On the host, run this line")
        pilot.app.post_message(Paste((SAMPLES_FOLDER / "simple-p2p.txt").read_text().replace("\n", "\r")))
        await appears(pilot, "SAVED")
        from_a_file = read_files([str(SAMPLES_FOLDER / "simple-p2p.txt")])
        assert replace(pilot.app.rig.snapshot, notes=(), files=()) == replace(from_a_file, notes=(), files=())


async def test_a_second_paste_is_added_to_the_first_until_d_starts_afresh():
    failure = (SAMPLES_FOLDER / "simple-p2p.txt").read_text()
    async with running("hgx-h100", SMALL) as (pilot, _):
        pilot.app.post_message(Paste(failure))
        await appears(pilot, "FAILED")
        pilot.app.post_message(Paste(LISTING))
        await until(pilot, lambda: pilot.app.session.view.snapshot.files == ("paste 1", "paste 2"))
        await appears(pilot, "Added to what you pasted")
        assert "FAILED" in visible(pilot)
        await pilot.press("d")
        pilot.app.post_message(Paste(LISTING))
        await appears(pilot, "UNTESTED")


async def test_a_paste_does_not_replace_opened_files():
    async with running(Rig(read_files([str(SAMPLES_FOLDER / "simple-p2p.txt")])), SMALL) as (pilot, screen):
        pilot.app.post_message(Paste(LISTING))
        await appears(pilot, "To add that, save it")
        assert (pilot.app.screen, "FAILED" in visible(pilot)) == (screen, True)


async def test_a_thin_paste_leads_to_the_line_that_would_tell_more(tmp_path):
    (tmp_path / "list.txt").write_text(LISTING.replace("GeForce RTX 4090", "L40S"))
    async with running(Rig(read_files([str(tmp_path / "list.txt")])), SMALL) as (pilot, screen):
        assert "Press f for how to get a fuller answer." in pane_text(screen.headline)
        await pilot.press("f", "G", "y")
        await appears(pilot, "run this line on the host")
        assert pilot.app.clipboard == ASK_ON_LINUX


@pytest.mark.parametrize("key", ["a", "t"])
async def test_small_copies_give_no_all_clear_and_r_then_tests_in_full(key):
    async with running(healthy()) as (pilot, screen):
        screen.session.options = replace(screen.session.options, size_bytes=64 * 1024)
        await press_and_finish(pilot, key)
        headline = pane_text(screen.headline)
        assert ("PARTLY TESTED" in headline, "Press r to test in full" in headline) == (True, True)
        await press_and_finish(pilot, "r")
        assert pane_text(screen.headline) == "✓ HEALTHY Nothing wrong was found."


def test_every_demo_is_under_one_question():
    assert sorted(name for demos in scenario.by_question().values() for name in demos) == scenario.names()


@pytest.mark.parametrize(("options", "verdict"), [([], "✓ HEALTHY"), (["--quick"], "◐ PARTLY TESTED")])
async def test_a_kept_check_counts_as_far_as_it_went(capsys, tmp_path, options, verdict):
    host = KeptHost(capsys, tmp_path)
    host.run("check", *options)
    async with running(host._open()) as (_, screen):
        assert pane_text(screen.headline).startswith(verdict)


async def test_a_live_hosts_snapshot_is_labelled_as_saved_when_it_is_opened():
    snapshot = replace(read_files([str(SAMPLES_FOLDER / "topo.txt")]), source="live")
    async with running(Rig(snapshot), SMALL) as (_, screen):
        assert pane_text(screen.title_bar).endswith("SAVED")


async def test_a_question_is_not_called_testing():
    async with running("flapping-link", LARGE) as (pilot, screen):
        await pilot.press("a")
        await until(pilot, lambda: "The tests wait for your answer." in pane_text(screen.headline))
        await press_and_finish(pilot, "n")
        assert "wait" not in pane_text(screen.headline)


async def test_a_message_leaves_the_status_line_in_view():
    async with running("bad-riser", SMALL) as (pilot, _):
        pilot.app.notify("a message")
        await appears(pilot, "a message")
        assert visible(pilot).splitlines()[-2] == " Target GPU0 ↔ GPU1   v verifies it"


async def test_a_terminal_of_120_columns_shows_load_memory_and_temperature():
    async with running("flapping-link", (120, 36)) as (pilot, _):
        await appears(pilot, "97% 41/48G 68°C")
