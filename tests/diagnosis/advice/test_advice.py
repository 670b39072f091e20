"""What to set: the narrowest change that avoids every failure, and nothing turned on unverified."""

import pytest
from msgspec.structs import replace

from p2ptui.diagnosis.advice.picking import NoSafeSetError, pick
from p2ptui.diagnosis.advice.programs import advise
from p2ptui.diagnosis.analysis import analyse
from tests.support.commands import run_cli, run_json
from tests.support.snapshots import VERIFIED, changed, crash, host, measured, nccl, pair, refused, result

OFF, NO_CUSTOM = {"NCCL_P2P_DISABLE": "1"}, ("--disable-custom-all-reduce",)
HANDOFFS = [result("pass", "handoff", src, 1 - src) for src in (0, 1)]
STAGED = [result("pass", "staged", src, 1 - src, gbps=20) for src in (0, 1)]
FAR = pair(path="PHB")
BY_HOST = nccl("pass", gbps=10, transport="SHM/direct")


def stale(way, corruption="stale"):
    return result("corrupt", "handoff", corruption=corruption, failed_while=way)


def on(name, *changes):
    snapshot = measured(name, lambda src, dst: None)
    for change in changes:
        snapshot = change(snapshot)
    return analyse(snapshot)


@pytest.mark.parametrize(
    ("changes", "environment", "arguments"),
    [
        ([], {}, ()),
        ([result("corrupt", "kernel-read")], OFF, NO_CUSTOM),
        ([stale("reading")], {}, NO_CUSTOM),
        ([stale("reading", "bit-flips")], OFF, NO_CUSTOM),
        ([stale("writing")], OFF, NO_CUSTOM),
        ([stale("writing"), nccl("pass")], {}, NO_CUSTOM),
        ([stale("writing"), BY_HOST], OFF, NO_CUSTOM),
        ([result("corrupt", "ipc-write")], OFF, NO_CUSTOM),
        ([result("corrupt", "ipc-write"), nccl("pass")], {}, NO_CUSTOM),
        ([result("corrupt", "ipc-write"), nccl("pass", transport="P2P/IPC")], OFF, NO_CUSTOM),
        ([result("corrupt", "vmm-write"), nccl("pass")], OFF, ()),
        ([nccl("hang")], OFF, NO_CUSTOM),
        ([nccl("hang"), *HANDOFFS], OFF, ()),
        ([lambda s: crash()(replace(s, results=()))], OFF, NO_CUSTOM),
        ([nccl("pass", "off"), nccl("pass", gbps=12)], OFF, ()),
        ([nccl("pass", "off"), nccl("pass", gbps=19)], {}, ()),
        ([FAR, BY_HOST, nccl("pass", "on")], {"NCCL_P2P_LEVEL": "PHB"}, ()),
        ([FAR, BY_HOST, nccl("pass", "on", gbps=10.5)], {}, ()),
        ([FAR, BY_HOST, nccl("pass", "on", transport="SHM/direct")], {}, ()),
        ([FAR, BY_HOST, nccl("pass", "on"), lambda s: replace(s, results=())], {}, ()),
        ([FAR, BY_HOST, nccl("pass", "on"), stale("reading")], {}, NO_CUSTOM),
        ([FAR], {}, ()),
    ],
)
def test_what_vllm_gets(changes, environment, arguments):
    programs = advise(analyse(changed(*VERIFIED, *changes))).programs
    assert (programs["vllm"].environment, programs["vllm"].arguments) == (environment, arguments)
    assert (programs["pytorch"].environment, programs["pytorch"].arguments) == (environment, ())
    assert programs["vllm"].reason.startswith("Change nothing") == (not environment and not arguments)


@pytest.mark.parametrize("failure", [result("hang"), stale("reading"), result("corrupt", "vmm-write"), nccl("corrupt")])
def test_a_findings_stop_gap_is_the_same_advice(failure):
    facts = analyse(changed(*VERIFIED, failure))
    vllm, stop_gap = advise(facts).programs["vllm"], facts.snapshot.findings[0].remedies[0]
    assert stop_gap.command == (vllm.shell or vllm.arguments[0])
    assert (NO_CUSTOM[0] in f"{stop_gap.action} {stop_gap.command}") == bool(vllm.arguments)


@pytest.mark.parametrize(
    ("name", "bad", "gpus", "environment"),
    [
        ("l40s-x10", (0, 5), None, {"NCCL_P2P_LEVEL": "PXB"}),
        ("l40s-x10", (0, 1), None, OFF),
        ("l40s-x10", (0, 1), (2, 3, 4), {}),
        ("dgx1-v100", (0, 1), None, OFF | {"NCCL_NVLS_ENABLE": "0"}),
        ("hgx-h100", (0, 1), None, OFF | {"NCCL_NVLS_ENABLE": "0"}),
    ],
)
def test_the_narrowest_level_that_avoids_a_bad_pair(name, bad, gpus, environment):
    assert advise(on(name, result("corrupt", "copy-push", *bad)), gpus).programs["pytorch"].environment == environment


def test_a_forced_run_that_fails_keeps_the_default_and_blames_the_pairs_that_it_added():
    ten = tuple(range(10))
    default = nccl("pass", gpus=ten)
    near = tuple(c for c in default(changed()).collectives[0].connections if c.src // 5 == c.dst // 5)
    facts = on("l40s-x10", nccl("pass", gpus=ten, connections=near), nccl("hang", "on", ten))
    assert advise(facts).programs["pytorch"].environment == {"NCCL_P2P_LEVEL": "PXB"}


def test_the_users_own_setting_goes_only_when_p2p_is_verified_and_faster():
    own = host(environment=OFF)
    faster = nccl("pass", "off", gbps=10), nccl("pass")
    assert advise(analyse(changed(own, *VERIFIED, *faster))).programs["pytorch"].unset == ("NCCL_P2P_DISABLE",)
    for changes in (VERIFIED, faster):
        assert advise(analyse(changed(own, *changes))).programs["pytorch"].unset == ()


@pytest.mark.parametrize(
    ("changes", "environment", "unset"),
    [
        ([*VERIFIED, *STAGED], {"GGML_CUDA_P2P": "1"}, ()),
        (VERIFIED, {}, ()),
        ([*VERIFIED[:4], *STAGED], {}, ()),
        ([*VERIFIED, *STAGED, stale("reading")], {}, ()),
        ([result("corrupt")], OFF, ("GGML_CUDA_P2P",)),
    ],
)
def test_what_llama_cpp_gets(changes, environment, unset):
    own = advise(analyse(changed(*changes))).programs["llama.cpp"]
    assert (own.environment, own.unset) == (environment, unset)


def test_with_no_test_it_says_so_and_keeps_jobs_off_p2p_that_is_in_doubt():
    untested = advise(analyse(changed()))
    assert (untested.tested, untested.programs["vllm"].shell) == (False, None)
    assert "run p2ptui check" in untested.programs["vllm"].reason
    forced = host(registry={"ForceP2P": "0x11"})
    assert advise(analyse(changed(forced))).programs["pytorch"].environment == OFF
    assert advise(analyse(changed(forced, *VERIFIED))).programs["pytorch"].environment == {}


def test_only_sglang_needs_telling_that_p2p_is_refused():
    programs = advise(analyse(changed(refused("CNS"), *STAGED))).programs
    assert {name for name, own in programs.items() if own.arguments or own.shell} == {"sglang"}


@pytest.mark.parametrize("failures", [[result("corrupt", "local", 0, 0)], [nccl("hang", "off"), nccl("hang")]])
def test_what_no_setting_avoids_is_never_called_fine(failures):
    advice = advise(analyse(changed(*VERIFIED, *STAGED, *failures)))
    assert advice.beyond_help
    assert all(own.reason.startswith("No P2P setting") and not own.shell for own in advice.programs.values())


def test_an_error_only_with_p2p_off_is_reported_but_stops_no_job():
    facts = analyse(changed(*VERIFIED, nccl("error", "off"), nccl("pass")))
    assert facts.snapshot.headline.endswith("with P2P off, though it passes by default.")
    assert (advise(facts).beyond_help, pick(facts, 2).verified) == ((), True)


def test_pick_avoids_a_set_on_which_nccl_failed_and_names_a_runner_up():
    facts = on("1080ti-x8", nccl("hang", gpus=(0, 1, 2, 3)))
    choice = pick(facts, 4, by_index=True)
    assert choice.command.startswith("CUDA_VISIBLE_DEVICES=4,5,6,7 CUDA_DEVICE_ORDER=PCI_BUS_ID")
    assert choice.runner_up not in (choice.gpus, (0, 1, 2, 3), None)
    assert 0 < choice.expected_busbw_range_gbps[0] < choice.expected_busbw_range_gbps[1] < 16
    with pytest.raises(NoSafeSetError, match="NCCL failed on GPUs 0-3"):
        pick(facts, 8)


def test_where_every_pair_that_was_tried_fails_the_others_stay_suspect_until_they_pass():
    tried = [nccl("hang", "on", (gpu, gpu + 1), narrows=True) for gpu in range(4)]
    failed = nccl("hang", gpus=tuple(range(8)), finished_at=1), *tried
    facts = on("hgx-h100", *failed)
    with pytest.raises(NoSafeSetError):
        pick(facts, 2)
    assert "among GPUs 0-7" in advise(facts, (0, 2, 4, 6)).programs["pytorch"].reason
    facts = on("hgx-h100", *failed, nccl("pass", gpus=(5, 6, 7), gbps=350, finished_at=2))
    assert (pick(facts, 3).gpus, advise(facts, (5, 6, 7)).programs["pytorch"].shell) == ((5, 6, 7), None)


def test_llama_cpp_is_not_sent_past_the_peer_limit():
    staged = [result("pass", "staged", src, dst, gbps=5) for src in range(10) for dst in range(10) if src != dst]
    snapshot = measured("l40s-x10", lambda src, dst: 25)
    for change in staged:
        snapshot = change(snapshot)
    shells = [advise(analyse(snapshot), range(count)).programs["llama.cpp"].shell for count in (9, 10)]
    assert shells == ["export GGML_CUDA_P2P=1", None]


def test_nccls_log_counts_for_more_than_its_rules():
    facts = analyse(changed(*VERIFIED, nccl("pass", gbps=8, transport="SHM/direct"), nccl("pass", "on")))
    assert (facts.snapshot.findings[0].id, advise(facts).programs["pytorch"].environment["NCCL_P2P_DISABLE"]) == (
        "nccl-slow",
        "0",
    )


@pytest.mark.parametrize(("level", "is_used"), [("SYS", True), ("5", True), ("PXB", False)])
def test_a_slow_forced_run_counts_only_for_those_who_force_it(level, is_used):
    runs = nccl("pass", "off", gbps=10), BY_HOST, nccl("pass", "on", gbps=2)
    facts = analyse(changed(*VERIFIED, FAR, host(environment={"NCCL_P2P_LEVEL": level}), *runs))
    assert (facts.snapshot.status == "warning", advise(facts).programs["pytorch"].environment == OFF) == (
        is_used,
        is_used,
    )


def test_an_nccl_that_is_told_to_read_is_not_spared_by_stale_reads():
    facts = analyse(changed(*VERIFIED, stale("reading"), host(environment={"NCCL_P2P_READ_ENABLE": "1"})))
    assert advise(facts).programs["pytorch"].environment == OFF


def test_a_control_that_could_not_start_does_not_clear_p2p():
    facts = analyse(changed(*VERIFIED, nccl("error", "off"), nccl("hang")))
    assert facts.snapshot.headline == "NCCL hangs on GPUs 0,1 with P2P."


def test_a_run_that_stopped_after_its_control_claims_no_pass():
    assert "; NCCL partly run;" in analyse(changed(*VERIFIED, nccl("pass", "off"))).snapshot.coverage


def test_a_runner_up_with_a_faulty_gpu_is_not_praised(capsys, tmp_path):
    (tmp_path / "check.json").write_text(run_cli(capsys, "check", "--demo", "bad-riser", "--quick", "--json")[1])
    reason = run_json(capsys, "pick", 3, tmp_path / "check.json")[1]["reason"]
    assert reason.endswith("Runner-up: GPUs 0-2, with a warning against GPU2.")
