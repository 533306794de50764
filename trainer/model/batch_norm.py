"""BatchNorm on a micro-batch of one example."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

logger = logging.getLogger("surefoot")

Forward = Callable[..., Tensor]


class SingleValueGuard:
    """torch refuses to train BatchNorm on one value a channel, which a dummy has, and at times an epoch's last step.

    Such a call is normalised by the running statistics, and leaves them alone.
    """

    def __init__(self) -> None:
        self._is_quiet = False

    def attach(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
                guarded = functools.partial(self._forward, name, module, module.forward)
                module.forward = guarded  # type: ignore[method-assign]

    @contextmanager
    def quietly(self) -> Iterator[None]:
        was_quiet, self._is_quiet = self._is_quiet, True
        try:
            yield
        finally:
            self._is_quiet = was_quiet

    def _forward(self, name: str, module: _BatchNorm, forward: Forward, /, *args: object, **kwargs: object) -> Tensor:
        is_tracking = module.running_mean is not None
        is_single = args and isinstance(args[0], Tensor) and args[0].numel() == module.num_features
        if not is_single or (is_tracking and not module.training):
            return forward(*args, **kwargs)
        if not self._is_quiet:
            self._is_quiet = True
            logger.warning(
                f"A micro-batch has a single example, so {name or 'the model'}, a {type(module).__name__}, uses its "
                "running statistics for it. If that is not rare, give each rank's micro-batches more examples."
            )
        statistics = {}
        if not is_tracking:
            zeros = torch.zeros_like(cast(Tensor, args[0]), dtype=torch.float32).flatten()
            statistics = {"running_mean": zeros, "running_var": zeros + 1}
        was_training, module.training = module.training, False
        module._buffers.update(statistics)
        try:
            return forward(*args, **kwargs)
        finally:
            module.training = was_training
            module._buffers.update(dict.fromkeys(statistics))
