"""Discounted sums over time, and the advantages and value targets that are made of them."""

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


@torch.no_grad()
def gae(
    reward: Tensor,
    value: Tensor,
    final_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    *,
    gamma: float,
    gae_lambda: float,
    valid: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates (arXiv 1506.02438) and TD(lambda) value targets.

        delta[t] = reward[t] + gamma * final_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * gae_lambda * advantage[t + 1] * (not done[t])

    All tensors are `[T, N]`. `value` is the critic's at `obs`, and `final_value` at `final_obs`,
    so a truncated episode bootstraps from its own last observation. A step that is not `valid`,
    such as a diverged one, has no advantage and passes none back.
    """
    shapes = {x.shape for x in (reward, value, final_value, terminated, done)}
    if len(shapes) > 1:
        raise ValueError(
            f"gae needs tensors of one shape [T, N], not {sorted(map(tuple, shapes))}."
        )
    delta = reward + gamma * torch.where(terminated, 0, final_value) - value
    done = done | terminated  # an agent may leave before its group restarts
    if valid is not None:
        delta, done = torch.where(valid, delta, 0), done | ~valid
    advantage = linear_scan(delta, (~done).to(delta.dtype) * (gamma * gae_lambda))
    return advantage, advantage + value
