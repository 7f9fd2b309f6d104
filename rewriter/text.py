"""Small pieces of sentences."""


def counted(number: int, noun: str) -> str:
    """As in "1 node" and "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
