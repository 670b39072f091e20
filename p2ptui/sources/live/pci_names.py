"""Device names from the system's pci.ids."""

import re
from collections.abc import Collection
from pathlib import Path

_LOCATIONS = ("usr/share/misc/pci.ids", "usr/share/hwdata/pci.ids", "usr/share/pci.ids")


def look_up(ids: Collection[tuple[int, int]], root: Path) -> dict[tuple[int, int], str]:
    """Names for (vendor, device) IDs. Those that the file lacks are left out."""
    text = _database(root) if ids else ""
    names = {}
    for vendor_id, device_id in ids:
        start = text.find(f"\n{vendor_id:04x}  ")
        section = re.compile(r"\n.*(?:\n[\t#].*)*").match(text, start) if start >= 0 else None
        if section and (entry := re.search(rf"\n\t{device_id:04x}  (.+)", section[0])):
            names[vendor_id, device_id] = entry[1]
    return names


def _database(root: Path) -> str:
    for location in _LOCATIONS:
        try:
            return "\n" + (root / location).read_text(encoding="utf-8", errors="replace")
        except OSError:
            continue
    return ""
