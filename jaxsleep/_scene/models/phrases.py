"""Words the items in the list of what is not simulated."""

from collections.abc import Sequence

_MOST_NAMES = 3


def counted(noun: str, count: int) -> list[str]:
    """For example ["3 sensors"], and nothing for none."""
    return [f"{count} {noun}{'s' * (count != 1)}"] if count else []


def named(feature: str, names: Sequence[str | int]) -> list[str]:
    """For example ["spatial tendons ('a', #1)"], and nothing for none. A number stands for an item without a name."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(repr(name) if isinstance(name, str) else f"#{name}" for name in distinct[:_MOST_NAMES])
    more = f" and {len(distinct) - _MOST_NAMES} more" if len(distinct) > _MOST_NAMES else ""
    return [f"{feature} ({shown}{more})"] if distinct else []
