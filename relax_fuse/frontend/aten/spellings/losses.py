"""Gradients of losses, as elementwise work that fuses into the gradient of a softmax."""

from __future__ import annotations

from typing import Any

import torch

from .registry import aten, counting, spells

_NO_REDUCTION, _MEAN = 0, 1


@spells(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """PyTorch scatters into zeros as large as the logits. The forward op checks the targets."""
    axis = min(x.ndim - 1, 1)
    classes = counting(x.shape[axis], x).view(-1, *[1] * (x.ndim - 1 - axis))
    target = target.unsqueeze(1) if axis else target.flatten()[:1]
    if reduction == _MEAN:
        gradient = gradient / total
    elif reduction == _NO_REDUCTION and axis:
        gradient = gradient.unsqueeze(1)
    if weight is not None:
        gradient = gradient * weight.view(classes.shape)
    return torch.where((classes == target) & (target != ignored), -gradient, 0)
