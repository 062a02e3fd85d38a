"""Discounted sums over time."""

from torch import Tensor


def linear_scan(value: Tensor, decay: Tensor) -> Tensor:
    """Solve `x[t] = value[t] + decay[t] * x[t + 1]` along the first axis, with 0 past the end.

    Each pass doubles the span that is summed, so T steps take log2(T) passes, not T.
    """
    x, decay, span = value.clone(), decay.clone(), 1
    while span < len(x):
        x[:-span] += decay[:-span] * x[span:]
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return x
