"""Direct preference optimisation: favour the chosen answer over the rejected one, more than a reference does."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import BaseTrainer, Batch, Example, Loss, Row, Step, setting
from trainer.forward import CausalForward, collate_tokens
from trainer.tasks.pairs import FIELDS, SIDES, encode_pair
from trainer.tasks.reference import as_reference, build_reference


class DpoTrainer(BaseTrainer):
    @dataclass
    class Task:
        beta: float = setting(0.1, "How strongly the model is held to the reference.", above=0)
        reference: str | None = setting(None, "A hub name or a folder. Default: the model as it starts.")

    forward: CausalForward

    def build_frozen_models(self) -> dict[str, nn.Module]:
        return build_reference(self, self.task.reference)

    def passes_only_text(self) -> bool:
        return type(self).compute_loss is DpoTrainer.compute_loss

    def encode(self, row: Row) -> Example | list[Example]:
        return encode_pair(row, super().encode)

    def collate(self, examples: list[Example]) -> Batch:
        answers = [{name: each[f"{side}_{name}"] for name in FIELDS} for side in SIDES for each in examples]
        passes = [[answer] for answer in answers] if self.one_at_a_time else [answers]
        return {"passes": [collate_tokens(each) for each in passes], "pairs": len(examples)}

    def count_targets(self, batch: Batch) -> int:
        return batch["pairs"]

    def compute_loss(self, batch: Batch) -> Loss:
        def log_probs(forward: CausalForward) -> Tensor:
            return torch.cat([forward.log_probs(each) for each in batch["passes"]]).view(2, -1)

        with as_reference(self) as forward:
            reference = log_probs(forward)
        chosen, rejected = self.task.beta * (log_probs(self.forward) - reference)
        rewards = {"margin": chosen - rejected, "accuracy": chosen > rejected, "chosen": chosen, "rejected": rejected}
        metrics = {f"reward_{name}": values.sum() for name, values in rewards.items()}
        return Loss(-F.logsigmoid(chosen - rejected).sum(), metrics=metrics)

    def count_flops(self, step: Step) -> tuple[float, float]:
        passes = [each for micro in step.micro_batches for each in micro.batch["passes"]]
        lengths = [length for each in passes for length in each["lengths"]]
        targets = sum(len(each["predictors"]) for each in passes)
        return self.flop_counter(lengths, targets), self.flop_counter.six_n(sum(lengths))
