"""The filters and the reference, against oracles written another way."""

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import torch
import torch.nn.functional as F

from stegfast import filters, reference

from .common import pixels

SQUARE_5 = [[-1, 2, -2, 2, -1], [2, -6, 8, -6, 2], [-2, 8, -12, 8, -2], [2, -6, 8, -6, 2], [-1, 2, -2, 2, -1]]
COMPASS = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]


def oracle(image, mode):
    """All 104 channels from shifted images and SciPy, without `filters`."""

    def shifted(direction, steps):
        taps = np.zeros((5, 5))
        taps[2 + steps * direction[0], 2 + steps * direction[1]] = 1
        return scipy.ndimage.correlate(image, taps, mode=mode)

    def square(taps, divisor):
        y, x = np.mgrid[-2:3, -2:3]
        halves = [True, y <= 0, x >= 0, y >= 0, x <= 0]
        return [scipy.ndimage.correlate(image, taps * half, mode=mode) / divisor for half in halves]

    groups = [
        [shifted(d, 1) - image for d in COMPASS],
        [(shifted(d, -1) - 2 * image + shifted(d, 1)) / 2 for d in COMPASS[:4]],
        [(shifted(d, -1) - 3 * image + 3 * shifted(d, 1) - shifted(d, 2)) / 3 for d in COMPASS],
        square(-np.outer([0, 1, -2, 1, 0], [0, 1, -2, 1, 0]), 4),
        square(np.array(SQUARE_5), 12),
    ]
    cosines = [np.sqrt((2 if k else 1) / 5) * np.cos(np.pi * k * (np.arange(5) + 0.5) / 5) for k in range(8)]
    rows = [scipy.ndimage.correlate1d(image, c, 0, mode=mode) for c in cosines]
    dct = [scipy.ndimage.correlate1d(row, c, 1, mode=mode) for row in rows for c in cosines]
    extremes = [f(group, axis=0) for group in groups for f in (np.min, np.max)]
    return np.stack([*(r for group in groups for r in group), *dct, *extremes])


@pytest.mark.parametrize(
    ("padding", "mode"), [("zeros", "constant"), ("reflect", "mirror"), ("valid", "constant")]
)
@pytest.mark.parametrize("activation", [None, "tlu", "tanh"])
def test_reference_matches_scipy(padding, mode, activation):
    x = pixels(1, 2, 11, 13).double()
    expected = np.concatenate([oracle(plane, mode) for plane in x[0].numpy()])
    expected = {None: expected, "tlu": expected.clip(-2, 2), "tanh": 2 * np.tanh(expected)}[activation]
    expected = expected[:, 2:-2, 2:-2] if padding == "valid" else expected
    found = reference.joint_residuals(x, activation=activation, threshold=2, padding=padding)
    np.testing.assert_allclose(found[0], expected, atol=1e-9)


def test_channel_selections_are_slices_of_the_whole():
    x = pixels(2, 1, 9, 7)
    parts = reference.joint_residuals(x).split([30, 64, 10], 1)
    for flags in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1)]:
        expected = torch.cat([part for part, on in zip(parts, flags, strict=True) if on], 1)
        assert torch.equal(reference.joint_residuals(x, *flags), expected)


def test_dct_has_25_orthonormal_filters_and_15_zeros():
    expected = scipy.fft.idctn(np.eye(25).reshape(25, 5, 5), axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(filters.dct(torch.float64, distinct=True)[:, 0], expected, atol=1e-12)
    assert (filters.dct().flatten(1) == 0).all(1).sum() == 15


def test_fold_keeps_the_convolution():
    x, weight = pixels(2, 1, 9, 9).double(), torch.randn(4, 104, 3, 3, dtype=torch.float64)
    whole = reference.joint_residuals(x)
    distinct = [*range(30), *(30 + 8 * i + j for i in range(5) for j in range(5)), *range(94, 104)]
    torch.testing.assert_close(
        F.conv2d(whole[:, distinct], filters.fold(weight, 30)), F.conv2d(whole, weight)
    )


@pytest.mark.parametrize("activation", [None, "tlu", "tanh"])
def test_gradcheck(activation):
    x = (3 * torch.rand(1, 1, 6, 5, dtype=torch.float64)).requires_grad_()
    weight = torch.randn(30, 1, 5, 5, dtype=torch.float64, requires_grad=True)

    def both(x, weight):
        fixed = reference.joint_residuals(x, activation=activation)
        return fixed, reference.joint_residuals(x, dct=False, activation=activation, weight=weight)

    assert torch.autograd.gradcheck(both, (x, weight), fast_mode=True)
