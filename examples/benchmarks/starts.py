"""Times one first call, from tracing to its compiled program, in a process of its own. Prints one JSON line.

JAXSLEEP_CACHE_DIR=$(mktemp -d) python starts.py step boxes 64 20 24
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import jax

import jaxsleep as js
import workloads
from scenes import build

HUMANOID = Path(__file__).parents[3] / "shared" / "data" / "models" / "humanoid.xml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("step", "gradient", "other_gradient"))
    parser.add_argument("scene", choices=("boxes", "humanoid"))
    for name in ("worlds", "boxes", "steps"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    if options.scene == "humanoid":
        with warnings.catch_warnings(action="ignore"):
            world = js.load_model(HUMANOID).build()
    else:
        world = build(workloads.towers(1, 1) if options.boxes == 20 else workloads.warehouse(options.boxes, 1))
    batch = jax.block_until_ready(js.replicate(world, options.worlds))

    def end(velocity: jax.Array, batch: js.State) -> js.State:
        start = batch.replace(bodies=batch.bodies.replace(velocity=velocity))
        return jax.vmap(lambda world: js.advance(world, options.steps))(start)

    functions = {
        "step": end,
        "gradient": jax.grad(lambda *arguments: end(*arguments).bodies.position[..., 2].sum()),
        "other_gradient": jax.grad(lambda *arguments: (end(*arguments).bodies.velocity ** 2).mean()),
    }
    start = time.perf_counter()
    jax.jit(functions[options.what]).lower(batch.bodies.velocity, batch).compile()
    print(json.dumps({"s": time.perf_counter() - start}))


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    main()
