import pytest
import torch

import slaterank as sr
from slaterank.training import loss, precision
from tests import tiny


def test_batches_of_any_size_are_padded_to_a_few_shapes_and_little_is_added():
    sizes = {rows: precision.padded_size(rows) for rows in range(1, 4_097)}
    assert len(set(sizes.values())) <= 40
    assert all(rows <= padded < rows + max(32, rows / 8) for rows, padded in sizes.items())


@pytest.mark.parametrize("shape", [(37, 128), (5, 13, 128)])
def test_a_bfloat16_layer_gives_about_the_float32_output_and_gradients(shape):
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, 160)
    x = torch.randn(shape, requires_grad=True)

    def results(y):
        return [y, *torch.autograd.grad(y.square().sum(), [x, layer.weight, layer.bias])]

    with precision.Bfloat16Linears():
        rounded = layer(x)
    for own, exact in zip(results(rounded), results(layer(x)), strict=True):
        assert (own.dtype, own.shape) == (torch.float32, exact.shape)
        assert 0 < (own - exact).norm() / exact.norm() < 0.01


def test_training_in_bfloat16_is_repeatable_and_ends_close_to_float32(model, monkeypatch):
    monkeypatch.setattr(precision, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(loss, "mixed_precision", lambda device, width: precision.Bfloat16Linears())
    first, second = (sr.train(tiny.config(), tiny.log(), items=tiny.catalogue()) for _ in range(2))
    assert first.predict(tiny.log()).equals(second.predict(tiny.log()))
    difference = abs(tiny.scores(first.predict(tiny.log())) - tiny.scores(model.predict(tiny.log())))
    assert 0 < difference.mean() < 0.005
