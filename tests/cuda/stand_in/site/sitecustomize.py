"""Python imports this at start-up, from its path."""

import os
import traceback

try:
    from tests.cuda import stand_in

    if stand_in.GPUS:
        stand_in.install()
except Exception:  # Python would only print it, and the tests would go on without a device
    traceback.print_exc()
    os._exit(1)
