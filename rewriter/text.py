"""Small pieces of sentences."""


def counted(number: int, noun: str) -> str:
    """As in "1 node" and "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def fresh(name: str, taken: set[str]) -> str:
    """The name with as many underscores as make it new. It is then taken."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
