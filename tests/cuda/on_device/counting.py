"""The stand-in's counters, for tests that also run on a real GPU."""

import pytest

from tests.cuda import stand_in

counters = None
if stand_in.GPUS:
    from tests.cuda.stand_in import counters  # noqa: F401

needs_counters = pytest.mark.skipif(not stand_in.GPUS, reason="Only the stand-in counts kernels and syncs.")
