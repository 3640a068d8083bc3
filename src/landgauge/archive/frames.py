"""Which of a location's dates stand for it when a model takes fewer."""


def evenly_spaced(held: int, count: int) -> list[int]:
    """Positions from the first to the last, rounded down as in the paper; one alone is the middle one."""
    if held <= count:
        return list(range(held))
    return [(held - 1) // 2] if count == 1 else [step * (held - 1) // (count - 1) for step in range(count)]
