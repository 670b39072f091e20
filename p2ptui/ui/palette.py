"""What each role looks like on dark, light and 16-colour terminals."""

from functools import cache
from typing import Literal, TypeAlias

from rich.style import Style
from textual.theme import Theme

Shade: TypeAlias = Literal["dark", "light", "ansi"]

_STYLES: dict[str, tuple[str, str, str]] = {
    "good": ("#87d787", "#1a7f37", "green"),
    "bad": ("bold #ff8787", "bold #cf222e", "bold red"),
    "warn": ("#ffd75f", "#9a6700", "yellow"),
    "accent": ("#87d7ff", "#0969da", "cyan"),
    "command": ("#87d7ff", "#0550ae", "cyan"),
    "dim": ("#949494", "#626262", "dim"),
    "title": ("bold", "bold", "bold"),
    "boundary": ("#af87d7", "#8250df", "magenta"),
    "lit": ("on #303a4e", "on #cfe3ff", "underline"),
    "blamed": ("underline on #4e3030", "underline on #ffd8d3", "underline"),
    "cursor": ("bold reverse", "bold reverse", "bold reverse"),
    "badge": ("bold #121212 on #ffd75f", "bold #121212 on #ffd75f", "bold reverse"),
    "key": ("bold #ffaf5f", "bold #bc4c00", "bold"),
    "clique0": ("bold #5fd7ff", "bold #0969da", "bold cyan"),
    "clique1": ("bold #ff87d7", "bold #bf3989", "bold magenta"),
    "clique2": ("bold #afd75f", "bold #4d7c0f", "bold green"),
    "clique3": ("bold #ffaf5f", "bold #bc4c00", "bold yellow"),
    "clique4": ("bold #afafff", "bold #6639ba", "bold blue"),
    "clique5": ("bold #5fd7af", "bold #0f766e", "bold"),
}


def shade_of(theme: Theme) -> Shade:
    return "ansi" if theme.name.startswith("ansi") else "dark" if theme.dark else "light"


@cache
def style_of(role: str, shade: Shade) -> Style:
    column = ("dark", "light", "ansi").index(shade)
    return sum((Style.parse(_STYLES[name][column]) for name in role.split()), Style())
