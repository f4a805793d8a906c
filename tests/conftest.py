import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

# Compiling dominates, so results are kept between runs, and shared with the programs that tests start.
os.environ.setdefault("JAXSLEEP_CACHE_DIR", str(Path(__file__).parents[1] / ".cache"))
# The tests compile many small programs around the native calls, and run each briefly.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share compilations share a process. Those of the standard world are the default group.

    The large groups start first, and the small ones even out the two processes.
    """
    for item in items:
        if not (item.get_closest_marker("xdist_group") or item.get_closest_marker("slow")):
            item.add_marker(pytest.mark.xdist_group("standard"))


@pytest.fixture(autouse=True, scope="module")
def release_programs(request):
    """The slow tests seldom share programs across files, and together theirs would fill more than 20 GB."""
    yield
    if request.config.option.markexpr != "not slow":
        jax.clear_caches()
        gc.collect()
