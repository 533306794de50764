"""What a rollout holds while it generates: gathered weights, the key-value cache and the prompts' activations."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trainer.base import BaseTrainer
from trainer.data import Example
from trainer.generation.batches import choose_limits, cut_batches
from trainer.generation.decode import decode
from trainer.generation.engine import Request
from trainer.generation.sampler import Sampler
from trainer.generation.transformers_engine import TransformersEngine
from trainer.parallel.unsharded import gathered_block_by_block, kept_unsharded, unsharded_bytes
from trainer.plan.memory import Memory

TOKENS_TO_WRITE = 3
"""The cache's growth between the last two stands for that of the rest."""


class HeaviestBatch:
    """The batch that rank 0 would write if each prompt of a step were `prompt`."""

    def __init__(self, trainer: BaseTrainer, engine: TransformersEngine, prompt: Example) -> None:
        args, model, settings = trainer.args, trainer.parallel_model, trainer.args.generation
        self.engine = engine
        self.new_tokens = settings.max_new_tokens
        samples = len(trainer.largest_rollout(prompt))
        request = Request(prompt, samples, 0, self.new_tokens, 0, settings.temperature, settings.top_p)
        exact = args.train.exact
        limits = choose_limits(engine.module.config, model.dtype.itemsize, trainer.world, settings.batch_size, exact)
        teams = 1 if exact else trainer.world_size // engine.team_size
        batch = cut_batches([request] * args.train.global_batch_size, limits, teams, lambda _: None)[0]
        self.requests = [replace(request, max_new_tokens=min(self.new_tokens, TOKENS_TO_WRITE))] * len(batch)
        self.prompts, self.answers = len(batch), len(batch) * samples
        self.inputs = trainer.prompt_inputs([prompt] * self.answers)
        self.shares_prompts = engine.shortcuts.shares_prompts and not self.inputs

    def measure(self, memory: Memory) -> int:
        """The peak while it is written, with all that training holds between steps."""
        model, module, world = self.engine.model, self.engine.module, self.engine.world
        keeps_all = model.args.generation.keep_gathered
        if keeps_all is None:
            card = memory.dry_run.gpu_memory
            keeps_all = not card or unsharded_bytes(module, model.dtype) <= (card - memory.live) // 2
        blocks = [] if keeps_all or world.size == 1 else model.blocks
        ends = np.ravel(module.generation_config.eos_token_id or 0).tolist()
        token = min(set(range(len(ends) + 1)) - set(ends))
        sampler = _Watcher(self.requests[0], self.answers, memory, token)
        memory.begin_phase("generating")
        with (
            model.evaluating(),
            kept_unsharded(module, but_for=blocks),
            gathered_block_by_block(blocks, world),
            model.autocast(),
        ):
            decode(module, self.requests, sampler, world.device, self.shares_prompts, self.inputs)
        peaks = sampler.peaks
        if self.new_tokens > len(peaks):
            memory.note_peak(peaks[-1] + (sampler.held[-1] - sampler.held[-2]) * (self.new_tokens - len(peaks)))
        return max(*peaks, memory.phase_peak)


class _Watcher(Sampler):
    """Notes the memory at each token. It dictates a real one that ends no answer, since the logits are fake."""

    def __init__(self, request: Request, answers: int, memory: Memory, token: int) -> None:
        super().__init__(range(answers), request.temperature, request.top_p, agree=lambda tokens: tokens)
        self.memory = memory
        self.token = token
        self.peaks: list[int] = []
        self.held: list[int] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        super().__call__(input_ids, scores)
        self.peaks.append(self.memory.phase_peak)
        self.held.append(self.memory.live)
        self.memory.begin_phase("generating")
        return (torch.arange(self.token + 1) == self.token).expand(len(scores), -1).byte()
