"""Convolution, pooling and resampling. Two rows or channels on three ranks leave one rank an empty piece."""

import random
from functools import partial

import pytest
from torch.nn import functional as F

import shardwise as sw
from tests.tensor.oracle import assert_matches, compare, grid, random_placements, values
from tests.tensor.rules.cases import COLUMNS, LAST, ROWS, WHOLE, table

IMAGES = (2, 2, 5, 4)
FRAMES = sw.Shard(2)

test_convolutions = table(
    {
        "batch": (partial(F.conv2d, padding="same"), [(IMAGES, ROWS), ((3, 2, 3, 3), None), ((3,), WHOLE)], ""),
        "out channels": (partial(F.conv1d, stride=2), [((4, 3, 7), WHOLE), ((2, 3, 2), ROWS), ((2,), ROWS)], ""),
        "in channels": (F.conv2d, [(IMAGES, COLUMNS), ((3, 2, 2, 2), COLUMNS), ((3,), WHOLE)], ""),
        "no batch dim": (F.conv3d, [((2, 3, 3, 3), ROWS), ((3, 2, 2, 2, 2), COLUMNS)], ""),
        "groups on batch": (partial(F.conv2d, groups=2), [(IMAGES, ROWS), ((4, 1, 2, 2), None)], ""),
        "depthwise": (partial(F.conv2d, groups=2), [(IMAGES, COLUMNS), ((2, 1, 2, 2), ROWS), ((2,), ROWS)], ""),
        "between groups": (partial(F.conv1d, groups=3), [((2, 6, 5), COLUMNS), ((9, 2, 2), ROWS), ((9,), None)], ""),
        "within groups": (partial(F.conv1d, groups=2), [((2, 6, 5), COLUMNS), ((4, 3, 2), None)], "all_to_all"),
        "transposed": (partial(F.conv_transpose2d, stride=2), [(IMAGES, COLUMNS), ((2, 3, 2, 2), ROWS)], ""),
        "transposed groups": (partial(F.conv_transpose1d, groups=2), [((3, 4, 5), ROWS), ((4, 3, 2), WHOLE)], ""),
        "width": (F.conv2d, [((3, 2, 5, 6), LAST), ((3, 2, 2, 2), None)], "all_to_all"),
        "patches": (partial(F.conv3d, stride=(1, 2, 2)), [((1, 2, 7, 4, 4), FRAMES), ((3, 2, 1, 2, 2), None)], ""),
        "fewer patches than ranks": (partial(F.conv1d, stride=2), [((1, 2, 4), LAST), ((3, 2, 2), None)], ""),
        "parted patches": (partial(F.conv1d, stride=3), [((1, 2, 11), LAST), ((3, 2, 3), None)], "all_to_all"),
        "from patches": (partial(F.conv_transpose1d, stride=2), [((1, 2, 5), LAST), ((2, 3, 2), None)], ""),
    }
)


def test_patches_under_any_cut():
    def run(rank):
        rng, mesh = random.Random(0), grid(2, 2)
        for _ in range(25):
            kernel, groups = [rng.randint(1, 3) for _ in range(2)], rng.randint(1, 2)
            op = rng.choice([F.conv2d, F.conv_transpose2d])
            options = {"stride": rng.choice([kernel, kernel, kernel[0]]), "padding": rng.choice([0, 0, (0, 1)])}
            images = values(rng.randint(1, 2), 2, rng.randint(3, 8), rng.randint(3, 8))
            inputs = [images, values(2, 2 // groups, *kernel), values(2)]
            placements = [random_placements(rng, each.shape, mesh.shape, True) for each in inputs]
            placements[0] = rng.sample([FRAMES, FRAMES, LAST, ROWS, COLUMNS, sw.Partial()], 2)
            compare(partial(op, groups=groups, **options), inputs, mesh, placements)

    sw.simulate(run, ranks=4)


IMAGE_OPS = {
    "max_pool": partial(F.max_pool2d, kernel_size=2, return_indices=True),
    "avg_pool": partial(F.avg_pool2d, kernel_size=3, padding=1, ceil_mode=True),
    "adaptive_avg_pool": partial(F.adaptive_avg_pool2d, output_size=1),
    "adaptive_max_pool": partial(F.adaptive_max_pool2d, output_size=(2, None)),
    "lp_pool": partial(F.lp_pool2d, norm_type=2, kernel_size=2),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "interpolate": partial(F.interpolate, scale_factor=1.5, mode="bilinear", antialias=True),
    "reflect": partial(F.pad, pad=(1, 2, 2, 0), mode="reflect"),
    "circular": partial(F.pad, pad=(1, 2, 2, 0), mode="circular"),
    "prelu": lambda x: F.prelu(x, values(2)),
    "grid_sample": lambda x: F.grid_sample(x, values(2, 3, 3, 2), align_corners=False),
}


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_image_ops_send_nothing_on_batch_or_channels(name):
    op = IMAGE_OPS[name]
    assert_matches(lambda x, y: (op(x), op(y)), [values(*IMAGES)] * 2, [ROWS, COLUMNS], ops=[])


def test_channels_that_do_not_fit_are_refused_even_if_the_pieces_would():
    with pytest.raises(sw.RankError, match="expects an input of 1 channels"):
        sw.simulate(lambda rank: F.conv1d(three_channels(), values(2, 1, 2)), ranks=3)


def three_channels():
    return sw.distribute_tensor(values(2, 3, 4), sw.make_mesh(tp=3), [COLUMNS])
