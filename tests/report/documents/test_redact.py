"""Reports that are safe to post."""

import json

import pytest

from p2ptui.model.snapshot import encode
from p2ptui.report.documents.redact import redact
from tests.support.commands import run_cli, run_json
from tests.support.snapshots import changed, host, nccl


def test_redaction_and_text_that_stays_text(capsys, tmp_path):
    _, snapshot = run_json(capsys, "report", "--demo", "2080ti-x8")
    secrets = ["secret-host", snapshot["gpus"][0]["uuid"], "1320099887766", "secret-job"]
    snapshot["host"] |= {"name": secrets[0], "environment": {"CUDA_VISIBLE_DEVICES": secrets[1]}}
    snapshot["gpus"][0] |= {"serial": secrets[2], "processes": [{"pid": 1, "name": secrets[3]}]}
    snapshot["gpus"][1]["name"] = "<b>[x](http://e.test)\x1b[2J ```"
    snapshot["notes"] = [f"GPU0 is in use by {secrets[3]} (pid 1) on {secrets[0]}"]
    snapshot["clues"] = [{"kind": "xid", "code": 79, "text": f"Xid 79, name={secrets[3]}, lost"}]
    path = tmp_path / "s.json"
    path.write_text(json.dumps(snapshot))
    assert all(secret in run_cli(capsys, "report", path, "--json")[1] for secret in secrets)
    assert secrets[0] in run_cli(capsys, "report", path, "--markdown", "--no-redact")[1]
    for options in (["--markdown"], ["--json", "--redact"], ["--redact"]):
        out = run_cli(capsys, "report", path, *options)[1]
        assert [secret for secret in [*secrets, "\x1b"] if secret in out] == []
    from markdown_it import MarkdownIt

    html = MarkdownIt("gfm-like").render(run_cli(capsys, "report", path, "--markdown")[1])
    assert "<b>" not in html
    assert "href" not in html
    assert (
        html.index("fell off the bus")
        < html.index("PCIe tree")
        < html.index("<h2>Findings")
        < html.index("<h2>Versions")
    )


@pytest.mark.parametrize("cause", ["busy", None], ids=["today's", "the first release's"])
def test_programs_that_have_ended_and_folders_are_redacted_too(capsys, tmp_path, cause):
    _, snapshot = run_json(capsys, "report", "--demo", "2080ti-x8")
    reason = "GPU0 is in use by secret-job (pid 1): wait, or pass --force"
    skip = {"src": 0, "dst": 0, "route": "local", "verdict": "skipped", "reason": reason, "skip_cause": cause}
    snapshot["results"] = [skip]
    snapshot["interruption"] = {"step": "a step", "at": 1, "rebooted": True, "earlier_results": [skip]}
    snapshot["notes"] = [
        "nothing at 8 GT/s fits /scratch/secret/state (Read-only)",
        r"nor C:\Users\A secret\state",
        r"nor \\secret\a",
    ]
    (tmp_path / "s.json").write_text(json.dumps(snapshot))
    out = run_cli(capsys, "report", tmp_path / "s.json", "--json", "--redact")[1]
    assert "secret" not in out
    assert "nothing at 8 GT/s fits (redacted) (Read-only)" in out


def test_only_known_kernel_options_and_no_file_name_survive(capsys, tmp_path):
    paste = tmp_path / "secret-customer.txt"
    paste.write_text(
        "GPU 0: NVIDIA L40S (UUID: GPU-11111111-2222-3333-4444-555555555555)\n"
        "BOOT_IMAGE=/vmlinuz-6.8-nvidia root=/dev/mapper/nvidia--secret ip=10.0.0.9::secret-pacs iommu=pt pci=realloc\n"
    )
    _, snapshot = run_json(capsys, "report", paste, "--redact")
    assert "secret" not in json.dumps(snapshot)
    assert snapshot["host"]["cmdline"] == "iommu=pt pci=realloc"


def test_markdown_has_the_date_and_unredacted_what_a_vendor_asks_for(capsys, tmp_path):
    _, snapshot = run_json(capsys, "report", "--demo", "hgx-h100")
    snapshot["gpus"][0] |= {"serial": "1653924", "vbios": "96.00.A5"}
    (tmp_path / "s.json").write_text(json.dumps(snapshot | {"taken_at": 86400}))
    redacted, whole = (
        run_cli(capsys, "report", tmp_path / "s.json", "--markdown", o)[1] for o in ("--redact", "--no-redact")
    )
    assert "Date: 1970-01-02 00:00 UTC" in redacted
    assert f"UUID {snapshot['gpus'][0]['uuid']}, serial 1653924, VBIOS 96.00.A5" in whole
    assert "1653924" not in redacted


@pytest.mark.parametrize(
    "reason",
    [
        "unhandled system error: Connect to 10.1.2.3<4455> failed on secret1",
        "cannot open NCCL_TOPO_FILE=/scratch/secret/topo.xml",
        "error:/scratch/secret/libnccl-net.so",
    ],
)
def test_nccls_own_words_name_no_host_address_or_folder(reason):
    text = encode(redact(changed(host(name="secret1.example.org"), nccl("error", reason=reason))))
    assert ("secret" in text, "10.1.2.3" in text, reason[:5] in text) == (False, False, True)


@pytest.mark.parametrize("label", ["hostname: ", "Hostname: ", "hostname ", "on host "])
def test_a_host_that_a_log_names_is_left_out(capsys, tmp_path, label):
    (tmp_path / "fm.log").write_text(f"[ERROR] [tid 1] {label}acme-node17 failed to find the GPU handle 123\n")
    text = run_cli(capsys, "report", tmp_path / "fm.log", "--markdown")[1]
    assert ("failed to find the GPU" in text, "acme" in text) == (True, False)
