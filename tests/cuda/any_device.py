"""A plugin for pytest. It lets tests that were written for the CPU compare a mesh of GPUs with a plain model there."""

import functools

import torch

torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)
