"""Discounted sums over time."""

import torch
from torch import Tensor


def linear_scan(value: Tensor, decay: Tensor) -> Tensor:
    """Solve `x[t] = value[t] + decay[t] * x[t + 1]` along the first axis, with 0 past the end.

    Each pass doubles the span that is summed, so T steps take log2(T) passes, not T. Gradients
    reach both arguments.
    """
    x, decay, span = value.clone(), decay[:-1], 1
    while span < len(x):
        x = torch.cat([x[:-span] + decay * x[span:], x[-span:]])
        x = x.to(value.dtype) if value.is_floating_point() else x
        decay, span = decay[:-span] * decay[span:], 2 * span
    return x
