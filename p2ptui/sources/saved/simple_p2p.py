"""The output of CUDA's simpleP2P sample."""

import re
from dataclasses import dataclass, field

from p2ptui.model.base import GIB, MIB
from p2ptui.model.results import Corruption, Result
from p2ptui.sources.saved.document import Document
from p2ptui.sources.saved.evidence import Evidence, Numbered

_TOOL = "simpleP2P"
_SIZE_BYTES = 64 * MIB
_COUNT = re.compile(r"CUDA-capable device count: (\d{1,3})\b")
_ACCESS = re.compile(
    r"Peer(?:-to-Peer \(P2P\))? access from (.{1,80}?) \(GPU(\d{1,3})\) -+> (.{1,80}?) \(GPU(\d{1,3})\) : (Yes|No)"
)
_PAIR = re.compile(
    r"(?:Enabling peer access|cudaMemcpy) between GPU(\d{1,3}) and GPU(\d{1,3})(?:\.|: (?:(\d{1,5}\.\d\d) ?GB/s)?)"
)
_WRONG = re.compile(r"Verification error @ element \d+: val = (\S{1,60}),")
_WORDS = (
    "CUDA-capable device count",
    " access from ",
    " between GPU",
    "Verification error",
    "Test passed",
    "Test failed",
)


@dataclass
class _Run:
    numbering: int
    last_line: int
    pair: tuple[int, int] | None = None
    values: list[str] = field(default_factory=list)
    outcome: str | None = None


def read(document: Document, evidence: Evidence) -> None:
    runs: list[_Run] = []
    for number, line in document.find(*_WORDS):
        count, access, pair, wrong = (pattern.search(line) for pattern in (_COUNT, _ACCESS, _PAIR, _WRONG))
        is_open = bool(runs) and not runs[-1].outcome and number - runs[-1].last_line < 30
        if count or ((access or pair or wrong) and not is_open):
            runs.append(_Run(evidence.new_numbering(_TOOL), number))
        elif not is_open:
            continue
        run = runs[-1]
        document.claim(_TOOL, run.last_line, number)
        run.last_line = number
        for index in range(int(count[1]) if count else 0):
            evidence.gpu(Numbered(run.numbering, index))
        if access and access[2] != access[4]:
            ends = [Numbered(run.numbering, int(access[group])) for group in (2, 4)]
            evidence.direction(*ends).state(cuda=access[5] == "Yes")
            for end, name in zip(ends, (access[1], access[3]), strict=True):
                evidence.gpu(end).state(name=name.strip())
        elif pair and pair[1] != pair[2]:
            run.pair = int(pair[1]), int(pair[2])
            if pair[3]:
                # It prints GiB/s as GB/s, alternates direction, and never checks these copies.
                gbps = round(float(pair[3]) * GIB / 1e9, 2)
                timed = Result(
                    0, 0, "copy-push", "unchecked", True, _TOOL, size_bytes=_SIZE_BYTES, checked_bytes=0, gbps=gbps
                )
                evidence.add_figure(Numbered(run.numbering, run.pair[0]), Numbered(run.numbering, run.pair[1]), timed)
        elif wrong:
            run.values.append(wrong[1].lower())
        elif line.strip() in ("Test passed", "Test failed!"):
            run.outcome = line.strip()
    for run in runs:
        _conclude(run, evidence)


def _conclude(run: _Run, evidence: Evidence) -> None:
    failed = bool(run.values) or (run.pair and run.outcome == "Test failed!")
    if failed and not run.pair:
        evidence.note("simpleP2P's errors come without the line that names its pair: GPUs 0 and 1 are assumed.")
    a, b = (Numbered(run.numbering, index) for index in run.pair or (0, 1))
    if failed:
        reason = "in one direction or both"
        evidence.add_figure(
            a, b, Result(0, 0, "kernel-read", "corrupt", True, _TOOL, corruption=_class(run.values), reason=reason)
        )
    elif run.pair and run.outcome:
        passed = Result(0, 0, "kernel-read", "pass", True, _TOOL, size_bytes=_SIZE_BYTES, checked_bytes=_SIZE_BYTES)
        evidence.add_figure(a, b, passed)
        evidence.add_figure(b, a, passed)


def _class(values: list[str]) -> Corruption | None:
    if values and all("nan" in value for value in values):
        return "all-ones"  # a word of all ones reads as NaN
    return "zeros" if values and set(values) == {"0.000000"} else None
