import pytest
import torch

from fastguide.training.axes import Axes


@pytest.mark.parametrize("shape", [(40, 9), (9, 40)])
def test_the_axes_are_the_leading_singular_vectors(shape):
    points = torch.randn(shape) * torch.linspace(0.2, 3, shape[1]) + 7
    left, values, _ = torch.linalg.svd((points - points.mean(0)).double(), full_matrices=False)
    expected = left[:, :3] * values[:3] * (len(points) / values[:3].square().sum()).sqrt()
    found = Axes.of(points, 3)(points).double()
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=1e-3, rtol=0)
