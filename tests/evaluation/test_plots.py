import pytest
import torch

from fastguide.evaluation import plots


@pytest.fixture
def drawn(monkeypatch):
    """The axes of what would be saved."""
    found = []
    monkeypatch.setattr(plots, "save", lambda figure, _: found.extend(figure.axes))
    return found


@pytest.mark.parametrize("omega", [0, 4, -0.5])
def test_a_flat_omega_plots_flat(omega, drawn):
    plots.plot_omega([0, 0.5, 1], {"a fox": omega + 1e-4 * torch.tensor([[0.0], [1], [-1]])}, None)
    low, high = drawn[0].get_ylim()
    assert low + 0.01 < omega < high - 0.01
    assert high - low >= 1


def test_the_trade_off_has_error_bars(drawn):
    plots.plot_trade_off({"": {"with": [(1, 10, 0.5, 2)], "without": [(2, 20), (3, 30)]}}, "x", "y", None)
    bars = [lines.get_segments()[0].tolist() for lines in drawn[0].collections]
    assert bars == [[[0.5, 10], [1.5, 10]], [[1, 8], [1, 12]]]
