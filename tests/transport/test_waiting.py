import gc
import time
import weakref

import torch

import shardwise as sw


def outlives_its_call(rank):
    def call():
        x = torch.ones(8)
        sw.collectives.all_reduce(x, out=x)
        return weakref.ref(x)

    gc.disable()
    time.sleep(rank)  # long enough for the first rank to look for a deadlock
    return call()() is not None


def test_a_long_wait_does_not_keep_the_callers_tensors():
    assert sw.launch(outlives_its_call, ranks=2) == [False, False]
