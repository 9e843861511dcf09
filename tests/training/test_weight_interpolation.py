import pytest
from torch import nn

from endosynth.training.weight_interpolation import copy_weights, interpolate_weights


@pytest.mark.parametrize(("optimum", "expected"), [(7, 6), (4.4, 4.4), (0, 3.6)])
def test_interpolate_weights_selects_lowest_score(optimum, expected):
    network = nn.Linear(1, 1, bias=False)
    nn.init.constant_(network.weight, 2)
    pretrained_weights = copy_weights(network)
    nn.init.constant_(network.weight, 6)
    interpolate_weights(network, pretrained_weights, lambda candidate: abs(candidate.weight.item() - optimum))
    assert network.weight.item() == pytest.approx(expected)
