"""The ticket: short, plain, and with nothing private but what identifies the cards."""

import pytest
from msgspec.structs import replace

from p2ptui.diagnosis.analysis import analyse
from p2ptui.model.machine import Process
from p2ptui.model.snapshot import encode
from p2ptui.report.documents.ticket import ticket
from tests.support.commands import run_cli
from tests.support.snapshots import VERIFIED, changed, gpus, host, measured, nccl, result


def test_a_healthy_host_takes_five_lines_and_an_untested_one_is_not_called_healthy(capsys):
    healthy = run_cli(capsys, "check", "--demo", "3090-x8-slots", "--ticket")[1].splitlines()
    assert (len(healthy), "HEALTHY" in healthy[0]) == (5, True)
    assert ["not run: NCCL" in row or "Not run" in row for row in healthy] == [False, False, False, False, True]
    assert "no verdict" in ticket(analyse(changed())).splitlines()[0]


def test_however_much_is_wrong_it_fits_thirty_lines():
    snapshot = gpus(serial="1" * 40, slot="S" * 200)(measured("dgx2-v100", lambda src, dst: 1))
    for gpu in range(16):
        snapshot = result("corrupt", src=gpu, dst=(gpu + 1) % 16, reason="words " * 300)(snapshot)
    text = ticket(analyse(nccl("hang", gpus=tuple(range(16)))(snapshot)))
    assert len(text.splitlines()) <= 30
    assert all(label in text for label in ("Problem:", "Cards:", "To confirm:", "Tested:"))
    assert text.isascii()


@pytest.mark.parametrize(("route", "tool"), [("copy-push", "simpleP2P\n"), ("handoff", "all_reduce_perf")])
def test_the_provider_is_not_sent_to_a_tool_that_would_pass(route, tool):
    assert tool in ticket(analyse(changed(*VERIFIED, result("corrupt", route))))


def test_the_users_own_software_is_not_laid_to_the_provider():
    text = ticket(analyse(changed(*VERIFIED, nccl("skipped", "off", unfit_for="gpu"))))
    assert ("no fault of the hardware" in text, "To confirm" in text) == (True, False)


@pytest.mark.parametrize(
    ("change", "words"),
    [(host(container=True), "No other program"), (gpus(virtualization="passthrough"), "ACS")],
)
def test_what_cannot_be_seen_from_here_is_not_ruled_out(change, words):
    failing = *VERIFIED, result("corrupt"), gpus(processes=())
    assert [words in ticket(analyse(changed(*failing, *more))) for more in ([], [change])] == [True, False]


@pytest.mark.parametrize(
    ("options", "shown"), [([], {"0132"}), (["--redact"], set()), (["--no-redact"], {"0132", "acme-7"})]
)
def test_only_the_cards_identities_are_left_in(capsys, tmp_path, options, shown):
    private = host(name="acme-7"), gpus(serial="0132", processes=(Process(1, "merger"),))
    (path := tmp_path / "a.json").write_text(encode(replace(changed(*private, result("corrupt")), source="live")))
    code, out, _ = run_cli(capsys, "report", path, "--ticket", *options)
    assert (code, {word for word in ("0132", "acme-7", "merger") if word in out}) == (1, shown)


@pytest.mark.parametrize("name", ["acme merger llm", "acme, merger", "acme", "'acme merger llm'"])
def test_a_process_name_in_an_xid_line_goes_whole(capsys, tmp_path, name):
    (path := tmp_path / "log").write_text(
        f"NVRM: Xid (PCI:0000:01:00): 79, pid=4242, name={name}, GPU has fallen off the bus.\n"
    )
    for form in ("--json", "--markdown", "--full"):
        out = run_cli(capsys, "report", path, "--redact", form)[1]
        assert ("name=(redacted), GPU has" in " ".join(out.split()), "merger" in out) == (True, False)


def test_a_gpu_of_a_log_is_named_by_its_address_and_the_log_is_the_first_evidence(capsys, tmp_path):
    (path := tmp_path / "log").write_text("NVRM: Xid (PCI:0000:48:00): 74, pid=1, NVLink: fatal error on link 2\n")
    out = run_cli(capsys, "report", path, "--ticket")[1]
    assert ("-i 0000:48:00.0" in out, "To confirm: sudo dmesg" in out) == (True, True)


def test_the_result_keeps_every_word_of_why_a_check_was_left_undone():
    snapshot = replace(changed(*VERIFIED), undone="the driver answered None")
    assert "the driver answered None." in ticket(analyse(snapshot))
