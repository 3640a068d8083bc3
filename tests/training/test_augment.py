import numpy as np
import pytest
import torch

from landgauge.training.augment import FlipRotate, random_flip_rotate


def test_crops_reach_all_eight_orientations_and_keep_labels_on_their_pixels():
    torch.manual_seed(0)
    crops = torch.arange(4.0).view(1, 2, 2).repeat(100, 1, 1)
    images, labels = random_flip_rotate([crops[:, None], crops])
    assert torch.equal(images[:, 0], labels)
    assert len(images.unique(dim=0)) == 8


@pytest.mark.parametrize(("rotates", "orientations"), [(True, 8), (False, 4)])
def test_a_sample_has_four_flips_and_eight_with_rotations(rotates, orientations):
    random = np.random.default_rng(0)
    moved = [FlipRotate.draw(random, rotates=rotates)(torch.arange(4).view(2, 2)) for _ in range(100)]
    assert len(torch.stack(moved).unique(dim=0)) == orientations
