"""The trainer against a plain PyTorch loop, on one process and on real ranks."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from tests.architectures import ARCHITECTURES, MIXTURES
from tests.ranks import run_on_ranks
from tests.runs import (
    PLAIN_SGD,
    assert_matches,
    count_labels,
    plain_loop,
    recipe,
    records,
    save_model,
    summed_loss,
    train,
    weights_of,
    write_rows,
)
from trainer import BaseTrainer

# 11 rows in batches of 5: no number of ranks but 1 divides a batch, and the last step has one row.
BATCH = 5
ADAMW = dict(optimizer__name="adamw", optimizer__lr=1e-3, optimizer__weight_decay=0.5, optimizer__eps=1e-5)
SETTINGS = {
    "micro_1": dict(train__micro_batch_size=1),
    "micro_2": dict(train__micro_batch_size=2),
    "micro_8": dict(train__micro_batch_size=8),
    "by_tokens": {},
    "recomputed": dict(train__activation_checkpointing=True, train__micro_batch_size=2),
    "resharded": dict(train__keep_gathered=False, train__micro_batch_size=1),
    "padded": dict(model__fast_path=False, train__micro_batch_size=3),
    "workers": dict(data__num_workers=2),
    "clipped_adamw": dict(ADAMW, optimizer__max_grad_norm=0.5),
    "bf16": dict(train__precision="bf16", train__micro_batch_size=2, train__activation_checkpointing=True),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    for name in ARCHITECTURES:
        save_model(folder / name, name, **({"router_aux_loss_coef": 0.0} if name in MIXTURES else {}))
    return folder


@pytest.fixture(scope="module")
def rows(home):
    return write_rows(home / "rows.jsonl", alike=BATCH)


class Gated(BaseTrainer):
    """Its loss is `always`, plus `sometimes` for a short example: many passes, and some ranks, never use that."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.sometimes, self.never = (torch.nn.Parameter(torch.zeros(3)) for _ in range(3))
            self.idle = torch.nn.Linear(3, 3)

        def forward(self, length):
            return self.always.sum() + (self.sometimes.sum() if length < 20 else 0)

    def build_model(self):
        return self.Model()

    def find_blocks(self, model):
        return [model.idle]

    def count_targets(self, batch):
        return 1

    def compute_loss(self, batch):
        return self.model(batch["input_ids"].shape[1]).float()


def train_all(home, ranks):
    results = {}
    common = dict(PLAIN_SGD, train__global_batch_size=BATCH)
    for name, settings in SETTINGS.items():
        changes = {**common, "train__num_epochs": 2, **settings}
        results[name] = train(recipe(home / f"{name}-{ranks}", home / "rows.jsonl", home / "tied", **changes))
    for name in ARCHITECTURES if ranks < 3 else ():
        results[name] = train(recipe(home / f"{name}-{ranks}", home / "rows.jsonl", home / name, **common))

    data = home / "rows.jsonl"
    for keep in (True, False):
        changes = dict(common, train__micro_batch_size=1, train__precision="bf16", train__keep_gathered=keep)
        results["gated", keep] = train(recipe(home / f"gated-{keep}-{ranks}", data, **changes), kind=Gated)
    trainer = BaseTrainer(recipe(home / f"scratch-{ranks}", data, data__eval=str(data), train__max_steps=1))
    results["scratch"] = weights_of(trainer)
    results["parts"] = [p.to_local().numel() for p in trainer.model.parameters() if isinstance(p, DTensor)]
    trainer = BaseTrainer(recipe(home / f"eval-{ranks}", data, home / "tied", data__eval=str(data), **common))
    results["eval"] = trainer.evaluate()
    return results


@pytest.fixture(scope="module")
def results(home, rows):
    return {1: [train_all(home, 1)], **{ranks: run_on_ranks(ranks, train_all, home, ranks) for ranks in (2, 3)}}


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("setting", [name for name in SETTINGS if name not in ("clipped_adamw", "bf16")])
def test_sgd_matches_a_plain_loop(home, rows, results, setting, ranks):
    reference = plain_loop(home / "tied", rows, BATCH, epochs=2)
    assert_matches(home / f"{setting}-{ranks}", results[ranks][0][setting], reference)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_matches_a_plain_loop_and_its_export_loads(home, rows, results, name, ranks):
    weights = results[ranks][0][name]
    assert_matches(home / f"{name}-{ranks}", weights, plain_loop(home / name, rows, BATCH))
    export = home / f"{name}-{ranks}" / "hf" / "latest"
    model, info = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(dict(model.named_parameters()), weights, atol=0, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_adamw_clips_by_the_global_norm_and_decays_only_matrices(home, rows, results, ranks):
    def adamw(model):
        groups = [{"params": [p], "weight_decay": 0.5 if p.ndim > 1 else 0.0} for p in model.parameters()]
        return torch.optim.AdamW(groups, lr=1e-3, eps=1e-5)

    reference = plain_loop(home / "tied", rows, BATCH, epochs=2, optimizer=adamw, clip=0.5)
    assert min(reference[1]) > 0.5
    assert_matches(home / f"clipped_adamw-{ranks}", results[ranks][0]["clipped_adamw"], reference)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_bf16_follows_fp32_and_keeps_fp32_masters(home, rows, results, ranks):
    losses, _, expected = plain_loop(home / "tied", rows, BATCH, epochs=2)
    logged = [record["loss"] for record in records(home / f"bf16-{ranks}")]
    assert logged == pytest.approx(losses, abs=0.05) and logged != pytest.approx(losses, abs=1e-5)
    start = dict(AutoModelForCausalLM.from_pretrained(home / "tied").named_parameters())
    for name, weight in results[ranks][0]["bf16"].items():
        assert weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())
        assert (weight - expected[name]).norm() < 0.2 * (start[name] - expected[name]).norm()


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("keep", [True, False])
def test_a_weight_that_only_some_passes_use_gets_their_gradients(rows, results, keep, ranks):
    batches = [rows[at : at + BATCH] for at in (0, 5, 10)]
    shares = sum(sum(len(row["input_ids"]) < 20 for row in batch) / len(batch) for batch in batches)
    weights = {
        name: weight[0].item() for name, weight in results[ranks][0]["gated", keep].items() if "idle" not in name
    }
    assert 0 < shares < 3 and weights == pytest.approx({"always": -0.3, "sometimes": -shares / 10, "never": 0}, 0.01)


def test_tokens_and_epochs_are_counted_over_all_ranks(home, rows, results):
    tokens = [sum(len(row["input_ids"]) for row in rows[at : at + BATCH]) for at in (0, 5, 10)]
    logged = records(home / "micro_2-3", ("tokens", "epoch"))
    assert logged == [{"tokens": count, "epoch": epoch} for epoch in (0, 1) for count in tokens]


def test_a_model_from_scratch_starts_alike_on_any_number_of_ranks(results):
    one = results[1][0]["scratch"]
    for ranks in (2, 3):
        torch.testing.assert_close(results[ranks][0]["scratch"], one, atol=0, rtol=0)
    # GPT-2's own rule: 0.2 as configured, and over the root of twice the layers for a residual projection.
    assert one["transformer.h.0.mlp.c_fc.weight"].std() == pytest.approx(0.2, rel=0.05)
    assert one["transformer.h.0.mlp.c_proj.weight"].std() == pytest.approx(0.1, rel=0.05)
    assert not torch.equal(one["transformer.h.0.mlp.c_fc.weight"], one["transformer.h.1.mlp.c_fc.weight"])


def test_each_rank_holds_its_share_of_the_weights(results):
    total = sum(weight.numel() for weight in results[1][0]["scratch"].values())
    assert [sum(rank["parts"]) for rank in results[2]] == [total // 2] * 2


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_evaluation_counts_each_row_once(home, rows, results, ranks):
    model = AutoModelForCausalLM.from_pretrained(home / "tied")
    loss = sum(summed_loss(model, row) for row in rows) / count_labels(rows)
    for rank in results[ranks]:
        assert rank["eval"] == pytest.approx({"eval/loss": loss.item(), "eval/perplexity": loss.exp().item()}, 1e-5)
