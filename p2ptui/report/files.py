"""Write a file whole or not at all."""

import os
import re
import time
from pathlib import Path

from p2ptui.model.errors import InputError
from p2ptui.model.snapshot import Snapshot


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # a device or a pipe must not be replaced
            return
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if os.access(partial, os.F_OK):
            partial.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def file_stem(name: str) -> str:
    return re.sub(r"[^\w.-]|^\.", "_", name)[:100]


def fresh_path(snapshot: Snapshot, suffix: str) -> Path:
    """A name in the current folder that overwrites nothing."""
    stem = f"p2ptui-{file_stem(snapshot.host.name or 'report')}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path(f"{stem}{f'-{number}' if number else ''}{suffix}") for number in range(1000))
    return next(path for path in candidates if not os.access(path, os.F_OK))
