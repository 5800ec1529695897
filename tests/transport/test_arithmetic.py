import math

import torch

from shardwise.transport import arithmetic


def test_an_infinite_part_of_a_complex_sum_leaves_the_other_part_alone():
    parts = [torch.tensor([complex(math.inf, 1)])] * 2
    assert arithmetic.reduce(parts, "sum", 1.0).item() == complex(math.inf, 2)
    assert arithmetic.reduce(parts, "avg", 1.0).item() == complex(math.inf, 1)
