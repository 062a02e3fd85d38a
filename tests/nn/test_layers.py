"""Layers."""

import torch

import surefoot as sf


def test_ensemble_linear_equals_separate_layers():
    layer, x = sf.nn.EnsembleLinear(3, 4, 2), torch.randn(3, 5, 4)
    for given in (x, x[0]):
        rows = [
            torch.nn.functional.linear(x, w, b)
            for x, w, b in zip(given.expand(3, 5, 4), layer.weight, layer.bias, strict=True)
        ]
        torch.testing.assert_close(layer(given), torch.stack(rows))
