"""A subclass of the classifier trainer gets the loss and gradients of a plain call on the batch that it made."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from tests.runs import PLAIN_SGD, recipe, records
from trainer import Example, UserError
from trainer.step.collate import pad_examples
from trainer.tasks.sequence_classification import SequenceClassificationTrainer


class PadsInEncode(SequenceClassificationTrainer):
    def encode(self, row):
        fields = self.tokenizer(row["text"], padding="max_length", max_length=24, truncation=True)
        return Example({**fields, "labels": self.labels.id_of(row["label"])}, 24)


class CollatesAlone(SequenceClassificationTrainer):
    def collate(self, examples):
        return pad_examples(examples, self.tokenizer.pad_token_id)


class HidesAToken(SequenceClassificationTrainer):
    def collate(self, examples):
        batch = super().collate(examples)
        batch["attention_mask"][:, 1] = 0
        return batch


class PadsOnTheLeft(SequenceClassificationTrainer):
    def collate(self, examples):
        return {name: value.flip(1) if value.ndim == 2 else value for name, value in super().collate(examples).items()}


class Bag(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return (super().forward(input_ids) * attention_mask[..., None]).sum(1)


class PlainModule(SequenceClassificationTrainer):
    def build_model(self):
        model = Bag(len(self.tokenizer), self.model_config.num_labels)
        self.reference = copy.deepcopy(model)
        return model


@pytest.mark.parametrize("kind", [PadsInEncode, CollatesAlone, HidesAToken, PadsOnTheLeft, PlainModule])
def test_the_first_step_is_that_of_a_plain_call(kind, home, tmp_path):
    changes = dict(PLAIN_SGD, model__tokenizer=None, train__max_steps=1, train__micro_batch_size=4)
    trainer = kind(recipe(tmp_path, home / "rows.jsonl", home / "bert", data__columns={"text": "prompt"}, **changes))
    assert trainer.forward.packed == (kind is not PlainModule)
    if kind is not PlainModule:
        trainer.reference = AutoModelForSequenceClassification.from_config(copy.deepcopy(trainer.model.config))
        trainer.reference.set_attn_implementation("eager")
        trainer.reference.load_state_dict(trainer.model.state_dict())
    trainer.train()

    ((batch, _),) = trainer.step.micro_batches
    output = trainer.reference(batch["input_ids"], batch["attention_mask"])
    loss = F.cross_entropy(getattr(output, "logits", output), batch["labels"])
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(trainer.reference.parameters())))
    (record,) = records(tmp_path)
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert ("layout" in batch) == (kind is CollatesAlone)


def test_block_sparse_attention_is_refused_with_the_ways_out(home, tmp_path, caplog):
    config = dict(model_type="big_bird", hidden_size=16, num_attention_heads=2, num_hidden_layers=1)

    def build(fast_path=True, **more):
        model = dict(model__name_or_path=None, model__config=config | more, model__fast_path=fast_path)
        args = recipe(tmp_path, home / "rows.jsonl", home / "bert", data__columns={"text": "prompt"}, **model)
        return SequenceClassificationTrainer(args)

    with pytest.raises(UserError, match="block-sparse attention"):
        build()
    assert build(attention_type="original_full").model.config.attention_type == "original_full"
    assert "BigBird" not in caplog.text
    assert not build(fast_path=False).forward.packed
    assert "a resumed run may be another run. Set model.config.attention_type: original_full" in caplog.text
