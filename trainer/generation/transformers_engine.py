"""Generation by the trained model itself, on any layout."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainer.data import Example
from trainer.errors import UserError
from trainer.forward import Batch
from trainer.forward.rotary import depends_on_length, forget_lengths
from trainer.generation.batches import choose_limits, cut_batches
from trainer.generation.decode import decode, has_rules_that_see_padding
from trainer.generation.engine import Completion, Request
from trainer.generation.probe import Shortcuts, prove_shortcuts
from trainer.generation.sampler import Sampler
from trainer.model.parallel_model import ParallelModel
from trainer.parallel.unsharded import fits_unsharded, gathered_block_by_block, kept_unsharded
from trainer.progress import note_progress
from trainer.rng import hash_seed, preserved_rng
from trainer.transfer import to_device

logger = logging.getLogger("surefoot")

TEAM = ("tensor", "context", "expert")
"""The ranks along these run each batch together."""


class TransformersEngine:
    """The ranks pool their requests, share out the batches, and each gets back the answers to its own."""

    def __init__(
        self, model: ParallelModel, prompt_inputs: Callable[[list[Example]], Batch], between_batches: Callable[[], None]
    ) -> None:
        if not (isinstance(model.module, PreTrainedModel) and model.module.can_generate()):
            raise UserError(f"A {type(model.module).__name__} cannot generate text.")
        self.model = model
        self.module = model.module
        self.world = model.dims.world
        self.prompt_inputs = prompt_inputs
        self.between_batches = between_batches
        self.team_groups = [group for name in TEAM if (group := model.dims.group(name))]
        self.team_size = model.dims.sharing * model.dims.degree("expert")
        self._has_told_of_gathering = False

    @functools.cached_property
    def shortcuts(self) -> Shortcuts:
        found = prove_shortcuts(self.module)
        batches = "padded batches" if found.pads else "batches of prompts of one length"
        batches = batches if found.batches else "one answer at a time, since a batch would change them"
        logger.info(f"Generation: {batches}{', each prompt computed once' * found.shares_prompts}.")
        return found

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        if self.model.compute_copies.depth and torch.is_grad_enabled():
            raise RuntimeError("Nothing can be generated during a training pass. Do it in a hook, or in a rollout.")
        note_progress("generating")
        keys = [_identify(request) for request in requests]
        pooled: dict[int, Request] = {}
        for theirs in self.world.all_gather_object(dict(zip(keys, requests, strict=True))):
            pooled |= theirs
        if not pooled:
            return []
        in_order = sorted(pooled)
        done: dict[int, list[Completion]] = {}
        for part in self.world.all_gather_object(self._run([pooled[key] for key in in_order])):
            done |= {in_order[number]: completions for number, completions in part.items()}
        return [done[key] for key in keys]

    def _run(self, requests: list[Request]) -> dict[int, list[Completion]]:
        """This rank's part, by the requests' numbers."""
        model, args, world = self.model, self.model.args, self.world
        team, teams = world.rank // self.team_size, world.size // self.team_size
        limits = choose_limits(
            self.module.config, model.dtype.itemsize, world, args.generation.batch_size, args.train.exact
        )
        batches = cut_batches(requests, limits, 1 if args.train.exact else teams, self._kind_of)
        keeps_all = self._keeps_gathered()
        done: dict[int, list[Completion]] = {}
        eager = torch.compiler.set_stance("force_eager") if args.train.compile else nullcontext()
        blocks = [] if keeps_all else model.blocks
        with eager, preserved_rng(), model.evaluating(), kept_unsharded(self.module, but_for=blocks):
            for first in range(0, len(batches), teams):
                self.between_batches()
                with gathered_block_by_block(blocks, world):
                    for batch in batches[first + team : first + team + 1]:
                        done |= zip(batch, self._decode([requests[number] for number in batch]), strict=True)
        forget_lengths(self.module)
        return done if world.rank % self.team_size == 0 else {}

    def _decode(self, requests: list[Request]) -> list[list[Completion]]:
        samples = [(each, hash_seed(each.seed, number)) for each in requests for number in range(each.samples)]
        if self.shortcuts.batches:
            completions = iter(self._decode_together(requests, [seed for _, seed in samples]))
        else:
            completions = (self._decode_together([replace(each, samples=1)], [seed])[0] for each, seed in samples)
        return [[next(completions) for _ in range(request.samples)] for request in requests]

    def _decode_together(self, requests: list[Request], seeds: list[int]) -> list[Completion]:
        first, device = requests[0], self.world.device
        sampler = Sampler(seeds, first.temperature, first.top_p, self._agree)
        inputs = self.prompt_inputs([request.prompt for request in requests for _ in range(request.samples)])
        shares = self.shortcuts.shares_prompts and not inputs and not self._depends_on_length(first)
        forget_lengths(self.module)
        with self.model.autocast():
            return decode(self.module, requests, sampler, device, shares, to_device(inputs, device))

    def _kind_of(self, request: Request) -> Hashable:
        """What the requests of a batch have in common."""
        fields = request.prompt.fields
        has_inputs = len(fields) > 1
        pads = self.shortcuts.pads and not has_inputs and not self._depends_on_length(request)
        pads = pads and (bool(request.temperature) or not has_rules_that_see_padding(self.module))
        settings = request.max_new_tokens, request.min_new_tokens, request.temperature, request.top_p
        return settings, has_inputs, None if pads else len(fields["input_ids"])

    def _depends_on_length(self, request: Request) -> bool:
        longest = len(request.prompt["input_ids"]) + request.max_new_tokens
        return depends_on_length(self.module.config.get_text_config(), longest)

    def _agree(self, tokens: Tensor) -> Tensor:
        for group in self.team_groups:
            tokens = group.all_gather(tokens[None], 0, group.size)[0]
        return tokens

    def _keeps_gathered(self) -> bool:
        keeps = self.model.args.generation.keep_gathered
        if keeps is None and self.world.size > 1:
            keeps = all(self.world.all_gather_object(fits_unsharded(self.module, self.model.dtype, self.world)))
            if not keeps and not self._has_told_of_gathering:
                self._has_told_of_gathering = True
                logger.warning("The whole model does not fit beside training, so each token gathers each block anew.")
        return bool(keeps) or self.world.size == 1


def _identify(request: Request) -> int:
    """Equal requests are answered once, whichever ranks they come from."""
    fields = {
        name: value.tolist() if hasattr(value, "tolist") else value for name, value in request.prompt.fields.items()
    }
    return hash_seed(repr(fields), repr(replace(request, prompt=Example({}, 0))))
