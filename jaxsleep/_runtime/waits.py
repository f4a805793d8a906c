"""Rearranges the passes of a `for_each`, so that an accelerator seldom waits for its host.

The host must read a value from the device at each test of a loop whose count is dynamic, even if it makes no trip. So a
run of passes gets one test of whether it has anything but its usual work. If not, it runs only that, in static loops.
"""

import itertools
from collections.abc import Iterator, Sequence

from jax import Array

from jaxsleep._runtime.loop import Pass, Rounds
from jaxsleep._runtime.math import any_of

_Work = Sequence[Pass | Rounds]


def _is_rare(item: Rounds) -> bool:
    return isinstance(item.needed, Array)


def _may_share(item: Pass | Rounds) -> bool:
    """Tells whether its usual work is known beforehand, and short enough to be compiled twice."""
    if isinstance(item, Pass):
        return not item.dense or item.light
    return _is_rare(item) or (item.continues is None and item.later is None and all(map(_may_share, item.work)))


def _tests(work: _Work) -> Iterator[Array]:
    """Yields, for each dynamic loop, whether it has more to do than usual."""
    for item in work:
        if isinstance(item, Rounds):
            yield from [item.needed] if _is_rare(item) else _tests(item.work)
        elif not item.dense:
            yield item.chunks > item.usual


def _usual(work: _Work) -> Iterator[Pass | Rounds]:
    for item in work:
        if isinstance(item, Rounds):
            if not _is_rare(item):
                yield item.replace(work=tuple(_usual(item.work)))
        elif item.dense or item.usual:
            yield item.replace(limit=item.usual or item.limit, dense=True)


def with_few_waits(work: _Work) -> Iterator[Pass | Rounds]:
    """Yields work with the same results. It cannot be taped, so it is not for derivatives."""
    for shares, group in itertools.groupby(work, _may_share):
        run = tuple(group)
        if not shares:
            yield from (x.replace(work=tuple(with_few_waits(x.work))) if isinstance(x, Rounds) else x for x in run)
        elif len(tests := list(_tests(run))) > 1 or (tests and any(_usual(run))):
            yield Rounds(1, (Rounds(1, run, any_of(tests), otherwise=tuple(_usual(run))),))
        else:
            yield from run
