"""What joints and soft bodies add to the solver's passes."""

import operator
from typing import NamedTuple

from jaxsleep._pool.kernel import Groups, merged
from jaxsleep._pool.loop import Pass


class Work(NamedTuple):
    tables: Groups
    load: tuple[Pass, ...] = ()
    strike: tuple[Pass, ...] = ()
    rewind: tuple[Pass, ...] = ()
    accelerate: tuple[Pass, ...] = ()
    push: tuple[Pass, ...] = ()
    relax: tuple[Pass, ...] = ()
    store: tuple[Pass, ...] = ()

    def then(self, other: "Work") -> "Work":
        return Work(merged(self.tables, other.tables), *map(operator.add, self[1:], other[1:]))
