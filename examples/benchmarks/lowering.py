"""Counts what one step of towers in 1,024 worlds asks of an accelerator, without needing one. Prints one JSON line.

A *loop* or *branch* waits for a value from the device. *Kernels* stand in for launches: they are the gathers, scatters,
sorts and reductions, before any fusion. Each is counted once for every place that calls it.
"""

import collections
import functools
import json
import re

import jax

import jaxsleep as js
import workloads
from scenes import build

KINDS = {
    "loops": ("while",),
    "branches": ("case", "if"),
    "kernels": ("gather", "scatter", "sort", "reduce", "reduce_window", "dot_general", "custom_call"),
}


def operations(module: str) -> collections.Counter[str]:
    """Of a StableHLO module, with its functions inlined."""
    bodies = {re.match(r"\w+ @([\w.]+)", text)[1]: text for text in module.split("func.func ")[1:]}

    @functools.cache
    def count(name: str) -> collections.Counter[str]:
        own = collections.Counter(re.findall(r"stablehlo\.(\w+)", bodies[name]))
        return sum(map(count, re.findall(r"call @([\w.]+)", bodies[name])), own)

    return count("main")


def main() -> None:
    traced, figures = jax.jit(jax.vmap(js.step)).trace(build(workloads.towers(1024, 1))), {}
    for platform in ("cuda", "tpu"):
        counts = operations(traced.lower(lowering_platforms=(platform,)).as_text())
        figures |= {f"{platform} {kind}": sum(counts[name] for name in names) for kind, names in KINDS.items()}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
