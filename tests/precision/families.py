"""Small models that are no language models, a family that trains any of them, and the plain loop under autocast."""

import copy

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.runs import PLAIN_SGD, recipe
from trainer import BaseTrainer
from trainer.parallel.dtensor import full_tensor

TIMESTEPS = [997.0, 998.0, 999.0]


def make_rows(count):
    draw = torch.Generator().manual_seed(0)
    return [
        {
            "values": torch.randn(6, generator=draw).numpy(),
            "image": torch.randn(3, 8, 8, generator=draw).numpy(),
            "ids": torch.randint(3, 32, (5,), generator=draw).numpy(),
            "time": TIMESTEPS[number % 3],
            "target": float(torch.randn((), generator=draw)),
        }
        for number in range(count)
    ]


class Denoiser(nn.Module):
    """A sinusoidal embedding, blocks, and a head that switches autocast off."""

    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.inputs, self.time, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), norm(8), nn.Tanh()) for _ in range(2))

    def forward(self, batch):
        self.last_times = batch["time"]
        angles = batch["time"].float()[:, None] * 0.3 ** torch.arange(4, device=batch["time"].device)
        hidden = self.inputs(batch["values"]) + self.time(torch.cat([angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head(hidden.float())[:, 0]


class Momentum(nn.Module):
    """As MoCo: the forward pass moves a frozen average, by less than bf16 can tell."""

    def __init__(self, student=None):
        super().__init__()
        self.student = student or Denoiser()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, batch):
        for number, (ours, theirs) in enumerate(zip(self.teacher.parameters(), self.student.parameters(), strict=True)):
            if number % 2:
                ours.data = ours.data * 0.99 + theirs.data * 0.01
            else:
                ours.data.lerp_(theirs.data, 0.01)
        return self.student(batch) + self.teacher(batch) / 10


def bert(**options):
    sizes = dict(vocab_size=32, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=12)
    return hf.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **options)


def vit():
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=12)
    return hf.ViTConfig(**sizes, image_size=8, patch_size=4, num_labels=1)


class ValueHead(nn.Module):
    """A language model that is given a soft prompt, beside a frozen tower."""

    def __init__(self):
        super().__init__()
        self.language = hf.BertModel(bert(), add_pooling_layer=False)
        self.tower = hf.ViTModel(vit(), add_pooling_layer=False).requires_grad_(False)
        self.prompt, self.head = nn.Parameter(torch.randn(8) / 50), nn.Linear(8, 1)

    def forward(self, batch):
        embedded = self.language.get_input_embeddings()(batch["ids"]) + self.prompt
        hidden = self.language(inputs_embeds=embedded).last_hidden_state[:, 0]
        return self.head(hidden + self.tower(batch["image"]).last_hidden_state[:, 0])[:, 0]


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.language = hf.BertModel(bert(), add_pooling_layer=False)

    def forward(self, batch):
        return self.language(batch["ids"]).last_hidden_state[:, 0, 0]


def whisper():
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = hf.WhisperConfig(vocab_size=32, d_model=8, num_mel_bins=24, max_source_positions=4, **sizes, **tokens)
    return hf.WhisperForConditionalGeneration(config)


def t5():
    config = hf.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, dropout_rate=0.0)
    return hf.T5ForConditionalGeneration(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=1)
    return hf.ResNetForImageClassification(config)


def guess(model, batch):
    if isinstance(model, hf.WhisperForConditionalGeneration):
        return model(batch["image"].flatten(1, 2), decoder_input_ids=batch["ids"], use_cache=False).logits[:, 0, 0]
    if isinstance(model, hf.T5ForConditionalGeneration):
        return model(batch["ids"], decoder_input_ids=batch["ids"], use_cache=False).logits[:, 0, 0]
    if isinstance(model, hf.BertForSequenceClassification):
        return model(batch["ids"]).logits[:, 0]
    return model(batch["image"]).logits[:, 0] if isinstance(model, hf.PreTrainedModel) else model(batch)


def summed_loss(model, batch):
    return F.mse_loss(guess(model, batch), batch["target"].float(), reduction="sum")


MODELS = {
    "denoiser": Denoiser,
    "batch_norm": lambda: Denoiser(nn.BatchNorm1d),
    "momentum": Momentum,
    "momentum_of_bert": lambda: Momentum(Text()),
    "value_head": ValueHead,
    "vit": lambda: hf.ViTForImageClassification(vit()),
    "resnet": resnet,
    "whisper": whisper,
    "t5": t5,
}


def seeded_model(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


def build(folder, make, rows=12, blocks=True, callbacks=(), **changes):
    """A trainer of the model that `make` gives."""

    class Family(BaseTrainer):
        def build_tokenizer(self):
            return None

        def build_model(self):
            return seeded_model(make)

        def find_blocks(self, model):
            return [*getattr(model, "blocks", ()), *super().find_blocks(model)] if blocks else []

        def build_dataset(self, source, train):
            return make_rows(rows)

        def compute_loss(self, batch):
            return summed_loss(self.model, batch)

    settings = PLAIN_SGD | dict(model__config={}, optimizer__lr=0.02, checkpoint__save_hf_weights=False)
    settings |= dict(train__precision="bf16", logging__report_throughput=False)
    return Family(recipe(folder, "none", **settings | changes), callbacks=list(callbacks))


def state_of(trainer):
    return {name: full_tensor(value).cpu().clone() for name, value in trainer.model.state_dict().items()}


def batch_of(rows, device="cpu"):
    return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]).to(device) for key in rows[0]}


def autocast_loop(make, rows=12, batch_size=4, device="cpu"):
    """The final state, with nothing of Surefoot's."""
    model, data = seeded_model(make).train(), make_rows(rows)
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for start in range(0, rows, batch_size):
        some = data[start : start + batch_size]
        with torch.autocast(device, torch.bfloat16):
            loss = summed_loss(model, batch_of(some, device))
        (loss / len(some)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.cpu() for name, value in model.state_dict().items()}


def error_of_update(make, ours, theirs, part=""):
    """As a share of how far the plain loop has moved the weights whose names hold `part`."""
    start = seeded_model(make).state_dict()
    names = [name for name in start if part in name and start[name].is_floating_point()]
    moved = torch.cat([(theirs[name] - start[name]).flatten() for name in names])
    errors = [ours[name].float() - theirs[name].to(ours[name].dtype).float() for name in names]
    return float(torch.cat([each.flatten() for each in errors]).norm() / moved.norm())
