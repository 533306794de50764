"""What to change when a run is out of memory."""

from __future__ import annotations

import logging
import os
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from callbacks.base import Callback

if TYPE_CHECKING:
    from trainer import TrainerState


class MemoryAdvice(Callback):
    """Names only what this recipe has not tried yet, starting with what leaves the result alone."""

    def on_exception(self, state: TrainerState, *, exception: BaseException, **kwargs: object) -> None:
        on_host = isinstance(exception, MemoryError) or "DefaultCPUAllocator" in str(exception)
        if not on_host and not isinstance(exception, torch.OutOfMemoryError):
            return
        ways = [*self._for_the_host()] if on_host else []
        if not on_host or self.trainer.device.type == "cpu":
            ways += self._for_generation() if _was_generating(exception) else self._for_the_model()
        headline = f"Rank {self.trainer.rank} ran out of {'host' if on_host else 'device'} memory. You can:"
        advice = "\n  - ".join([headline, *(ways or ["give each rank more host memory"])])
        if self.trainer.world_size == 1:
            exception.add_note(advice)  # below the traceback, which is yet to be printed
        else:
            logging.getLogger("surefoot").error(advice)

    def _for_the_host(self) -> Iterator[str]:
        args = self.trainer.args
        if args.checkpoint.save_async:
            yield "set checkpoint.save_async=false: it holds a copy of the checkpoint in host memory"
        if args.data.num_workers:
            yield f"lower data.num_workers from {args.data.num_workers}"
        if args.train.offload and self.trainer.device.type != "cpu":
            kinds = " and ".join(args.train.offload)
            yield f"set train.offload=[] if the GPU has room: it pins host memory for the {kinds}"
        if "activations" in args.train.offload and args.train.activation_checkpointing == "selective":
            yield "set train.activation_checkpointing=true: it keeps, and so offloads, much less"

    def _for_generation(self) -> Iterator[str]:
        """Which keeps no activations, so that nothing about micro-batches or checkpointing would help."""
        trainer, settings = self.trainer, self.trainer.args.generation
        if settings.batch_size != 1:
            rounding = " (an exact run that has saved a checkpoint cannot change this)" * trainer.args.train.exact
            size = settings.batch_size // 2 if settings.batch_size else 8
            yield f"set generation.batch_size={size}: fewer answers at once, though a prompt's stay together{rounding}"
        if trainer.world_size > 1 and settings.keep_gathered is not False:
            yield "set generation.keep_gathered=false: one whole block at a time, several times slower"
        yield from self._for_the_state()
        yield f"lower generation.max_new_tokens from {settings.max_new_tokens}, which changes the result"
        yield from (f"start a new run, whose result differs, with {change}" for change in self._for_a_new_run())

    def _for_the_model(self) -> Iterator[str]:
        yield from self._with_the_same_result()
        args = self.trainer.args
        if args.train.precision == "fp32":
            yield "set train.precision=bf16: it halves the activations, and changes the result"
        yield from (f"start a new run, whose result differs, with {change}" for change in self._for_a_new_run())

    def _with_the_same_result(self) -> Iterator[str]:
        trainer, args, train = self.trainer, self.trainer.args, self.trainer.args.train
        size, on_gpu = train.micro_batch_size, trainer.device.type != "cpu"
        rounding = " (an exact run that has saved a checkpoint cannot change this)" if train.exact else ""
        if size != 1:
            yield f"set train.micro_batch_size={size // 2 if size else 1}: the batch of a step stays the same{rounding}"
        if trainer.parallel_model.keeps_gathered:
            yield "set train.keep_gathered=false: each rank now holds whole weights and gradients through a step"
        if trainer.blocks and not train.activation_checkpointing and not train.compile:
            yield "set train.activation_checkpointing=selective: the same result, with under half the activations"
        if trainer.blocks and train.activation_checkpointing is not True:
            yield "set train.activation_checkpointing=true: the same result, for about a third more time"
        if on_gpu and train.activation_checkpointing and "activations" not in train.offload:
            yield f"set {self._offloading('activations')}: the same result, with the blocks' inputs in host memory"
        if not args.model.fast_path:
            yield f"set model.fast_path=true: no padding, no whole logits, and long sequences in tiles{rounding}"
        if args.profiler.enabled:
            yield "set profiler.enabled=false"
        yield from self._for_the_state()

    def _for_the_state(self) -> Iterator[str]:
        on_gpu = self.trainer.device.type != "cpu"
        if on_gpu and "optimizer" not in self.trainer.args.train.offload and self._optimizer_has_state():
            yield f"set {self._offloading('optimizer')}: the same result, with the optimizer's state in host memory"
        settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        if on_gpu and "expandable_segments" not in settings:
            yield "set PYTORCH_ALLOC_CONF=expandable_segments:True in the environment, against fragmentation"
        more = "GPUs" if on_gpu else "machines"
        yield f"use more {more}: weights, gradients and optimizer state are divided among the ranks"

    def _for_a_new_run(self) -> Iterator[str]:
        args = self.trainer.args
        if args.optimizer.name.lower() == "adamw" and args.model.lora is None:
            yield "optimizer.name=adamw_8bit: its state takes a quarter of the memory"
        if args.model.name_or_path and args.model.lora is None:
            yield "model.lora.r=16: frozen weights need no gradients and no optimizer state"
        can_quantize = args.parallel.tensor == 1 and args.train.precision != "fp8"
        if args.model.lora and not args.model.quantize and can_quantize:
            yield "model.quantize=nf4: the blocks' frozen weights take 4 bits each"
        if args.model.lora and args.model.lora.dora and args.train.activation_checkpointing is not True:
            yield "model.lora.dora=false: DoRA keeps each adapted layer's output for the backward pass"
        yield f"data.max_seq_len below {self.trainer.max_seq_len}"

    def _offloading(self, kind: str) -> str:
        return f"train.offload=[{','.join([*self.trainer.args.train.offload, kind])}]"

    def _optimizer_has_state(self) -> bool:
        """And is one of ours, which are known to work with it offloaded."""
        name = self.trainer.args.optimizer.name.lower()
        return name in ("adamw", "adamw_8bit", "muon") or (name == "sgd" and bool(self.trainer.args.optimizer.momentum))


def _was_generating(exception: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(exception.__traceback__))
    return "trainer.generation.transformers_engine" in modules
