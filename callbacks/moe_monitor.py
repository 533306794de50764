"""How evenly a mixture of experts uses its experts."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from callbacks.base import Callback, Metrics, StateDict

if TYPE_CHECKING:
    from trainer import TrainerState

NAME = "expert_load.jsonl"


class MoeMonitor(Callback):
    """Counts the choices of real training tokens over the logging window. It adds no wait for the device to a step."""

    load: torch.Tensor | None = None
    """[layers, experts], over all ranks, so that it survives a resume on any number of them."""
    training = False

    def on_init_end(self, state: TrainerState, **kwargs: object) -> None:
        self.forward: Any = self.trainer.forward
        if self.forward is None or self.forward.expert_load is None:
            logging.getLogger("surefoot").warning("moe_monitor is enabled, but the model has no experts to watch.")
        else:
            self.load = torch.zeros_like(self.forward.expert_load, device=self.trainer.device)

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.training = True
        self.on_load(state)

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        if self.training:
            self.trainer.run_folder.rewind(NAME, state.global_step, keys=["shares"])

    def on_step_begin(self, state: TrainerState, **kwargs: object) -> None:
        if self.load is not None:
            self.forward.expert_load.zero_()
            self.micro_batches_left = len(self.trainer.step.micro_batches)  # any further passes are weightless
            self.forward.count_experts = self.micro_batches_left > 0

    def on_substep_end(self, state: TrainerState, **kwargs: object) -> None:
        if self.load is not None:
            self.micro_batches_left -= 1
            self.forward.count_experts = self.micro_batches_left > 0

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        if self.load is not None:
            counts = self.forward.expert_load.to(self.load.device, non_blocking=True)
            if self.trainer.world_size > 1:
                dist.all_reduce(counts)
            self.load += counts

    def record_metrics(self) -> Metrics:
        if self.load is None or not self.trainer.state.global_step:
            return {}
        load = self.load.cpu().double()
        self.load.zero_()
        # Shares, which are the same however many ranks have counted the same tokens.
        shares = load / load.sum(1, keepdim=True).clamp(min=1)
        imbalance = (shares.amax(1) * shares.shape[1]).tolist()
        self.trainer.run_folder.append(NAME, {"step": self.trainer.state.global_step, "shares": shares.tolist()})
        figures = {"moe/imbalance": max(imbalance), "moe/unused_experts": int((load == 0).sum())}
        for layer, row in enumerate(shares.tolist()):
            figures[f"moe/layer_{layer}/imbalance"] = imbalance[layer]
            if self.trainer.args.moe_monitor.per_expert:
                figures |= {f"moe/layer_{layer}/expert_{expert}": share for expert, share in enumerate(row)}
        return figures

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False
        if self.load is not None:
            self.forward.count_experts = False

    on_exception = on_train_end

    def state_dict(self) -> StateDict:
        return {} if self.load is None else {"load": self.load.cpu().clone()}

    def load_state_dict(self, state: StateDict) -> None:
        self.load = state["load"].to(self.trainer.device, copy=True)
