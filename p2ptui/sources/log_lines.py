"""Pick out the log lines that bear on P2P, from the live kernel log or any pasted log. AerLog takes PCIe errors."""

import re
from collections.abc import Iterable

from p2ptui.model.address import ADDRESS_PATTERN, parse_address
from p2ptui.model.machine import Clue, ClueKind
from p2ptui.model.xids import XID_RECOVERY_CHANGED, xid_clue

_LONGEST_LINE = 1000
_ADDRESS = rf"(?P<address>{ADDRESS_PATTERN})"
_SLOT = r"(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?)"
_NO_HANDLE = r"Unable to determine the device handle for GPU ?(?:\d+: )?"
_FIRST_FUNCTION = r"(?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.0)"  # a GPU's others are audio, USB or virtual
_REFUSED = r"NVRM: installed in this system (?:is not supported by|requires use of)"
_NEXT_NCCL_LINE = re.compile(r"[\w.-]{1,80}:\d{1,8}:\d{1,8} \[\d{1,3}\] .*")
_HOST = re.compile(
    r"[\w.:%-]{1,120}<\d{1,5}>"  # NCCL's way to give a host and its port
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b[0-9a-f]{4}(?::[0-9a-f]{1,4}){0,6}::[0-9a-f:]{1,30}"
    r"|(?P<label>on host |on node |\(host |(?i:hostname)[ :=]{1,3})[\w.-]+"
    r"|\b[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63}){1,5}\.(?:com|net|org|edu|gov|io|ai|cn|de|uk|local|internal|lan)\b"
)
FAILED_STARTS: tuple[ClueKind, ...] = ("no-address-space", "not-started")
_KERNEL_TELLTALES = (
    *("Xid", "IO_PAGE_FAULT", "DMAR", "fallen off", "device handle", "is 0M @"),
    *("RmInitAdapter failed", "failed with error", "NVRM: installed in", "necessary power"),
)
TELLTALES = (
    *_KERNEL_TELLTALES,
    *("mapping ", "not yet init", "cudaError", "ERROR_", "ailure", "rror 205", "rror 711", "rror 802", "rror: "),
    *("code=", "rror 217", "eer access is not supported", "uncorrectable NVLink"),
)
# The kind of clue, its code unless the line gives one, and its pattern. The first match wins.
_PATTERNS: tuple[tuple[ClueKind, int | None, str], ...] = (
    # Xid 45 only says that work was cancelled. The Xid that it blames may have left the log long ago.
    ("xid", None, rf"Xid \((?:PCI:)?{_SLOT}[^)]*\): 45, .{{0,120}}caused by previous Xid (?P<code>\d{{1,3}})"),
    ("xid", None, rf"Xid \((?:PCI:)?{_SLOT}[^)]*\): (?P<code>\d{{1,3}}),"),
    ("xid", None, r"Xid \([^)]{1,40}\): (?P<code>\d{1,3}),"),  # somebody blanked out the address
    ("gpu-lost", None, rf"NVRM: .{{0,40}}?{_SLOT}.{{0,80}}fallen off the bus"),
    ("gpu-lost", None, rf"{_NO_HANDLE}{_SLOT}: (?:Unknown Error|GPU is lost)"),
    ("gpu-lost", None, r"NVRM: (?:GPU has )?fallen off the bus"),
    # Without the driver's prefix, only its exact words at the end of a line tell it from a sentence about it.
    ("gpu-lost", None, r"(?:^|pid=.{0,60}, |79, )GPU has fallen off the bus\.?\s*$"),
    ("no-address-space", None, rf"NVRM: BAR\d is 0M @ 0x0 \(PCI:{_SLOT}\)"),
    ("not-started", None, rf"NVRM: (?:GPU {_SLOT}: )?(?:RmInitAdapter failed|GPU does not have the necessary power)"),
    ("not-started", None, rf"NVRM: The NVIDIA GPU {_SLOT}.{{0,40}}{_REFUSED}"),  # /dev/kmsg keeps it on one line
    ("not-started", None, _REFUSED),
    ("not-started", None, rf"nvidia: probe of {_FIRST_FUNCTION} failed with error"),
    ("not-started", None, rf"nvidia {_FIRST_FUNCTION}: probe with driver nvidia failed with error"),
    ("iommu-fault", None, rf"IO_PAGE_FAULT device={_ADDRESS}"),
    ("iommu-fault", None, rf"(?:\b[a-z][\w-]{{1,30}} )?{_ADDRESS}: AMD-Vi: Event logged \[IO_PAGE_FAULT"),
    ("iommu-fault", None, rf"DMAR: ?\[DMA (?:Read|Write)[^\]]*\] Request device \[{_ADDRESS}\]"),
    ("cuda-error", 205, r"mapping of buffer object failed|cudaErrorMapBufferObjectFailed|ERROR_MAP_FAILED"),
    ("cuda-error", 217, r"peer access is not supported between(?: these two devices)?"),
    ("cuda-error", 217, r"cudaErrorPeerAccessUnsupported|ERROR_PEER_ACCESS_UNSUPPORTED"),
    ("cuda-error", 220, r"uncorrectable NVLink error detected|cudaErrorNvlinkUncorrectable"),
    ("cuda-error", 711, r"peer mapping resources exhausted|cudaErrorTooManyPeers|ERROR_TOO_MANY_PEERS"),
    ("cuda-error", 802, r"system not yet initialized|cudaErrorSystemNotReady|ERROR_SYSTEM_NOT_READY"),
    ("cuda-error", None, r"(?i)cuda (?:failure|error)[ :=(]*(?:code[ =:]*)?(?P<code>205|217|711|802)(?![\d.])"),
)
_COMPILED_PATTERNS = tuple((kind, code, re.compile(pattern)) for kind, code, pattern in _PATTERNS)
_CUDA_PATTERNS = tuple(row for row in _COMPILED_PATTERNS if row[0] == "cuda-error")


def clues_in(lines: Iterable[str]) -> tuple[Clue, ...]:
    """The clues in these lines, each fault once."""
    found: dict[object, Clue] = {}
    for line in lines:
        if any(word in line for word in TELLTALES) and (clue := clue_in(line)):
            keep_once(found, clue)
    return tuple(found.values())


def keep_once(found: dict[object, Clue], clue: Clue) -> object:
    """Keep the first line of each fault, but the last word on what recovery a GPU needs. Give the fault's key."""
    key = clue.kind, clue.bus_id, clue.code, clue.severity
    if key not in found or clue.code == XID_RECOVERY_CHANGED:
        found[key] = clue
    return key


def clue_in(line: str) -> Clue | None:
    line = line[:_LONGEST_LINE].replace("device [0x", "device [").replace(":0x00.", ":00.")
    may_be_the_kernels = any(word in line for word in _KERNEL_TELLTALES)
    for kind, code, pattern in _COMPILED_PATTERNS if may_be_the_kernels else _CUDA_PATTERNS:
        if match := pattern.search(line):
            fields = match.groupdict()
            # Starting at the match leaves out a syslog prefix, which holds the host's name.
            # What follows a CUDA error is the program's own, and may name anything.
            text = match[0] if kind == "cuda-error" else without_hosts(line[match.start() :])[:160]
            number = int(fields["code"]) if "code" in fields else code
            bus_id = parse_address(fields.get("address") or "")
            return xid_clue(text, bus_id, number or 0) if kind == "xid" else Clue(kind, text, bus_id, number)
    return None


def without_hosts(text: str) -> str:
    """The text without host names, addresses or another NCCL process's line, since reports get passed on."""
    return _HOST.sub(r"\g<label>(address)", _NEXT_NCCL_LINE.sub("", text[:_LONGEST_LINE])).strip()


def parse_registry(text: str) -> dict[str, str]:
    """The keys in the driver's RegistryDwords, from its params file or a kernel command line."""
    settings = re.findall(r'RegistryDwords(?:PerDevice)?(?:: |=)"?([^"\n]{0,2000})', text)
    return {
        key: value for found in settings for key, value in re.findall(r"(\w+) ?= ?(0[xX][0-9a-fA-F]+|\d+)\b", found)
    }
