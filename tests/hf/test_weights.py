"""Each trainer ends with the stock class's one-process weights and logs."""

import pytest

from tests.hf.runs import KINDS, assert_matches_stock

QUICK = {("sft", "fsdp=2", False), ("dpo", "pp=2", False)}
CASES = [
    pytest.param(kind, mesh, lora, marks=() if (kind, mesh, lora) in QUICK else pytest.mark.slow)
    for kind in KINDS
    for mesh in ("fsdp=2", "tp=2", "pp=2")
    for lora in (False, True)
]


@pytest.mark.filterwarnings("error:.*they run all at once")
@pytest.mark.parametrize(("kind", "mesh", "lora"), CASES)
def test_weights_and_logs(kind, mesh, lora, tmp_path):
    assert_matches_stock(kind, tmp_path, mesh, lora=lora)
