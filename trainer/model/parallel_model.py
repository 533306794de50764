"""A model on its ranks: the one owner of which weights are live, whether shards, gathered ones or compute copies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.config.schema import ModelConfig, Recipe
from trainer.data.tokenizer import Tokenizer
from trainer.forward import CausalForward, TargetForward
from trainer.forward.classifier import ClassifierForward
from trainer.model.autocast import Autocast
from trainer.model.average import WeightAverage
from trainer.model.batch_norm import SingleValueGuard
from trainer.model.compute_copies import ComputeCopies
from trainer.model.dropout import in_eval_mode
from trainer.model.lora import Lora
from trainer.model.parallelize import parallelize
from trainer.model.precision import Precision, plan_precision
from trainer.model.text_only import unreached_by_text, without
from trainer.model.trainable import choose_trainable, prepare_frozen
from trainer.model.unfreezing import Unfreezing
from trainer.model.weights import InitialWeights
from trainer.parallel.buffers import buffer_places, keeping_buffers
from trainer.parallel.dims import ParallelDims
from trainer.parallel.fsdp_patches import follow_weights
from trainer.parallel.gathering import GradSync, KeepUnsharded

ModelForward = CausalForward | ClassifierForward | TargetForward


class ParallelModel:
    """The trained model, or a frozen one such as a teacher.

    It starts unsharded, and may be on the meta device. `choose_trainable` and `forward` come next, and then
    `parallelize`. From there on, code that touches the module says which weights it needs by entering a context.
    """

    def __init__(
        self,
        module: nn.Module,
        blocks: list[nn.Module],
        args: Recipe,
        dims: ParallelDims,
        *,
        trained: bool,
        text_only: bool = False,
        config_dtype: torch.dtype | None = None,
    ) -> None:
        """With `text_only`, no batch has images or sound. `config_dtype` is the type that the source's config names."""
        self.module = module.train() if trained else module.eval().requires_grad_(False)
        self.args = args
        self.dims = dims
        self.trained = trained
        self.config_dtype = config_dtype
        self.weights = InitialWeights(module, args.train.seed, args.origin, trained=trained)
        self.unreached = unreached_by_text(module) if text_only else []
        """Weights that no batch passes through."""
        self.blocks = without(blocks, self.unreached)
        if not trained:
            prepare_frozen(self.weights, self.blocks, args)
        self.forward: ModelForward | None = None
        """The fast path of a transformers model."""
        self.lora: Lora | None = None
        self.dtype = torch.float32
        """The type that it computes in."""
        self.precision = Precision()
        self.compute_copies = ComputeCopies(module, self.dtype)
        self.unfreezing = Unfreezing(self.weights, self.precision)
        self._autocast: Autocast | None = None
        self.grad_syncs: Sequence[GradSync] = []
        self.average = WeightAverage(module, args.ema)
        self.single_values = SingleValueGuard()
        self._is_averaged = False
        self._fsdp_modules: list[FSDPModule] = []

    def choose_trainable(
        self, config: PreTrainedConfig | None, tokenizer: Tokenizer | None, initial: ModelConfig
    ) -> None:
        """Freeze what the recipe freezes and add its adapters. `initial` is the run's first `model` section."""
        self.weights.check_source(self.args, config)
        is_from_scratch = isinstance(self.module, PreTrainedModel) and not self.module.config.name_or_path
        if self.args.model.lora and is_from_scratch and not self.dims.world.dry_run:  # A plan needs no weights.
            raise self.args.error("model.lora", "adapts a pretrained model. Set model.name_or_path.")
        self.lora = choose_trainable(self.weights, self.blocks, self.unreached, tokenizer, self.args, initial)
        self.weights.keep_source_files(self.args, has_processor=hasattr(tokenizer, "tokenizer"))

    def parallelize(self, dtype: torch.dtype) -> None:
        """Shard the module and load its weights. All ranks call this together."""
        args, module = self.args, self.module
        if not self.trained:
            args = replace(args, train=replace(args.train, activation_checkpointing=False))
        self.dtype = dtype
        self.precision = plan_precision(module, dtype, self.unreached)
        if self.trained:
            self.single_values.attach(module)
        idle = set(self.unreached)
        unreached = [name for name, weight in module.named_parameters() if weight in idle]
        self.grad_syncs = parallelize(self.weights, self.blocks, args, self.dims, self.precision)
        self.unfreezing = Unfreezing(self.weights, self.precision, unreached)
        if isinstance(module, FSDPModule):
            self._fsdp_modules = [each for each in self.module.modules() if isinstance(each, FSDPModule)]
            if not self.trained:  # Its head may be called again in the trained model's backward pass.
                module.set_reshard_after_forward(False, recurse=False)
        else:
            self.compute_copies = ComputeCopies(module, dtype, self.precision.computed_narrow)
        if dtype != torch.float32:
            self._autocast = Autocast(dtype, self.precision.computed_narrow, self.compute_copies)
            self._autocast.attach(module, self.precision)
        if self.lora:
            self.lora.check_pretrained(self.weights.random)
            if not self.dims.world.dry_run:
                self.lora.start_magnitudes()

    def load_skipped_weights(self) -> None:
        """The initial weights that a resume has left out, unless its checkpoint has been loaded by now."""
        if self.weights.missing and not self.args.origin.checkpoint:
            self.weights.load_missing()
            if self.lora:
                self.lora.start_magnitudes()
            self.refresh()

    @property
    def model(self) -> nn.Module:
        """The module, as families reach it: `self.frozen[name].model`."""
        return self.module

    @property
    def digest(self) -> str:
        """Of the frozen pretrained weights, which a checkpoint holds in their place."""
        return self.weights.digests.frozen

    @property
    def source_dtype(self) -> torch.dtype | None:
        """The type that the source stores its weights in. Older configs do not say."""
        return self.config_dtype or self.weights.layout.main_dtype

    @property
    def keeps_gathered(self) -> bool:
        """Whether the whole weights stay on each rank from a step's first micro-batch to its last."""
        return any(isinstance(each, KeepUnsharded) for each in self.grad_syncs)

    def refresh(self) -> None:
        """Make the next forward pass see the master weights as they are now."""
        self._settle()
        self.compute_copies.refresh()

    def restore_trainable(self, changes: Mapping[str, bool]) -> None:
        """Freeze and unfreeze as a checkpoint has it, before its values are loaded."""
        self._settle()
        if changes or self.unfreezing.changes:
            self.unfreezing.restore(changes)
            self._follow_weights()

    def running(self, micro_batch: int, num_micro_batches: int) -> AbstractContextManager[None]:
        """For one micro-batch's forward and backward pass. Gradients may be reduced only in a step's last."""
        for each in self.grad_syncs:
            each.set_grad_sync(micro_batch, num_micro_batches)
        return self.compute_copies.standing_in()

    def autocast(self) -> AbstractContextManager[object]:
        """Around a family's forward pass and loss, and not the backward pass."""
        return self._autocast.switched_on(self.dims.world.device) if self._autocast else nullcontext()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the weights are their moving averages, if the run keeps any."""
        if self._is_averaged or not self.average.values:
            yield
            return
        self._swap_with_average()
        try:
            yield
        finally:
            self._swap_with_average()

    def refuse_while_averaged(self) -> None:
        """For saving and loading, which would take the weights for their averages and the averages for the weights."""
        if self._is_averaged:
            raise RuntimeError("A checkpoint cannot be saved or loaded inside averaged_weights(). Do that after it.")

    def _swap_with_average(self) -> None:
        with self.sharded():
            self.average.swap()
        self._is_averaged = not self._is_averaged
        self.refresh()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For forward passes in eval mode and without gradients, which leave no trace in the buffers."""
        self.refresh()
        with (
            self.sharded(),
            torch.no_grad(),
            in_eval_mode(self.module),
            keeping_buffers(list(buffer_places(self.module).values())),
            self.compute_copies.standing_in(),
        ):
            yield

    @contextmanager
    def sharded(self) -> Iterator[nn.Module]:
        """For reading or changing weights: at both ends, the parameters are this rank's shards of the masters."""
        self._settle()
        yield self.module
        self._settle()

    def _settle(self) -> None:
        self._reshard()
        if self.trained and not self.compute_copies.depth and self.unfreezing.follow():
            self._follow_weights()

    def _follow_weights(self) -> None:
        """After some have been frozen or unfrozen, which may have changed their type."""
        for module in self._fsdp_modules:
            follow_weights(module)
        if not self._fsdp_modules:
            self.compute_copies.renew(self.module, self.precision.computed_narrow)
        if self.lora:
            self.lora.note_unfrozen({name: self.unfreezing.weights[name] for name in sorted(self.unfreezing.thawed)})

    def _reshard(self) -> None:
        """Drop the whole weights that a forward pass with no backward pass leaves behind, before they go stale."""
        for module in self._fsdp_modules:
            module.reshard()
