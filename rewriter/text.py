"""Small pieces of sentences, and new names."""

from collections.abc import Sequence

_FEW = 3


def counted(number: int, noun: str) -> str:
    """As in "1 node" and "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def first_few(names: Sequence[str], count: int = _FEW) -> str:
    """As in "a, b, c and 2 more"."""
    rest = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + rest


def fresh(name: str, taken: set[str]) -> str:
    """The name with as many underscores as make it new. It is then taken."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
