"""Plans of the families that are not causal language models, against real runs."""

import copy
import json
import random

import pytest
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from tests.plan.test_plan import CPU, H100, command, measure_peak
from tests.runs import lines, recipe
from tests.tasks.image_inputs import POLICY_TASK, image_recipe, policy_recipe, write_image_inputs
from trainer.plan.estimate import estimate

LENGTH = 32
BERT = dict(model_type="bert", hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
BERT |= dict(max_position_embeddings=LENGTH, attention_probs_dropout_prob=0.0)
T5 = dict(model_type="t5", d_model=64, d_ff=256, d_kv=32, num_layers=2, num_heads=2)
VIT = dict(model_type="vit", image_size=64, patch_size=8, hidden_size=64, intermediate_size=256, num_hidden_layers=2)
VIT |= dict(num_attention_heads=2)
RESNET = dict(model_type="resnet", embedding_size=32, hidden_sizes=[64, 128], depths=[1, 1])
MULTI_LABEL = {"problem_type": "multi_label_classification", "labels": ["a", "b", "c"]}
TEXT = {
    "seq2seq": dict(trainer="seq2seq", model__config=T5),
    "masked_lm": dict(trainer="masked_lm", model__config=BERT, ema__enabled=True),
    "regression": dict(
        trainer="sequence_classification",
        model__config=BERT,
        task={"problem_type": "regression"},
        data__columns={"label": "stars"},
    ),
    "multi_label": dict(trainer="sequence_classification", model__config=BERT, task=MULTI_LABEL),
    # So many rows for so small a micro-batch that the loss over all of them is most of the peak.
    "embedding": dict(trainer="embedding", model__config=BERT, data__max_seq_len=2, train__global_batch_size=2048),
}
NAMES = [*TEXT, "vit", "resnet", "policy"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    write_image_inputs(folder)
    draw = random.Random(0)
    with open(folder / "texts.jsonl", "w") as file:
        for _ in range(2048):
            texts = ("".join(draw.choices("abc", k=LENGTH)) for _ in range(5))
            row = dict(zip(("text", "prompt", "completion", "anchor", "positive"), texts, strict=True))
            print(json.dumps(row | {"label": ["a", "c"], "stars": draw.random()}), file=file)
    return folder


def family(home, run, name, **changes):
    changes = {"train__max_steps": 2, "train__global_batch_size": 8, "logging__report_throughput": False, **changes}
    if name == "policy":
        return policy_recipe(run, home / "episodes.jsonl", task=POLICY_TASK | {"width": 256}, **changes)
    if name in TEXT:
        micro = 128 if name == "embedding" else 4
        changes |= {"data__max_seq_len": LENGTH, "train__micro_batch_size": micro, **copy.deepcopy(TEXT[name])}
        return recipe(run, home / "texts.jsonl", **changes)
    config = {"vit": VIT, "resnet": RESNET}[name]
    return image_recipe(run, home / "pictures", None, model__config=config, task__processor={"size": 64}, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_plan_has_a_real_runs_sizes_with_and_without_the_data(home, tmp_path, name):
    precision = "bf16" if name in ("vit", "seq2seq") else "fp32"
    args, run = family(home, tmp_path / "run", name, train__precision=precision), tmp_path / "run"
    found = estimate(args, 1, CPU)
    without = copy.deepcopy(args)
    without.data.train = str(tmp_path / "absent")
    guessed = estimate(without, 1, CPU)
    measured = measure_peak(args)
    print(f"{name}: estimated {found.peak_bytes_per_rank}, without data {guessed.peak_bytes_per_rank}, real {measured}")
    assert [found.peak_bytes_per_rank, guessed.peak_bytes_per_rank] == pytest.approx([measured] * 2, rel=0.15)
    assert found.tokens == sum(record[found.unit] for record in lines(run / "metrics.jsonl"))
    assert found.unit == guessed.unit == ("tokens" if name in TEXT else "examples")
    shards = sum(file.stat().st_size for file in (run / "checkpoints" / "step_2").glob("*.distcp"))
    assert found.checkpoint_bytes < shards < found.checkpoint_bytes + 2000 * count_shards(run)
    assert found.export_bytes == sum(each.nbytes for each in load_file(run / "hf/latest/model.safetensors").values())
    assert found.ema_bytes_per_rank == 4 * found.parameters * args.ema.enabled


def count_shards(run):
    """Each is stored with a header of its own."""
    return len(FileSystemReader(run / "checkpoints" / "step_2").read_metadata().state_dict_metadata)


def test_every_rank_scores_the_rows_of_all_ranks(home, tmp_path):
    args = family(home, tmp_path, "embedding", train__precision="auto")
    args.data.train, args.train.global_batch_size = "absent", 2 * 8192
    scores = 4096 * 2 * 8192 * 4  # of the anchors that a GPU takes at a time, in fp32
    assert 2 * scores < estimate(args, 2, H100).peak_bytes_per_rank < 6 * scores


def test_too_many_images_get_a_smaller_micro_batch_but_not_one_of_one(home, tmp_path, capsys):
    args = family(home, tmp_path / "run", "resnet", train__global_batch_size=256, ema__enabled=True)
    args.data.train = "absent"
    text = command(args, tmp_path, capsys, "--device", "0.05GiB")
    assert "of up to 256 examples" in text and "EMA" in text and "token" not in text.lower()
    advice = next(line for line in text.splitlines() if " fits " in line).partition(" with ")[2]
    assert advice in ("train.micro_batch_size=32", "train.micro_batch_size=64")


@pytest.mark.slow
def test_a_loss_over_eight_times_the_batch_holds_hardly_more_tensor_memory(home, tmp_path):
    def peak(batch):
        sizes = dict(train__global_batch_size=batch, train__micro_batch_size=16, train__max_steps=2)
        settings = dict(trainer="embedding", model__config=dict(BERT), data__max_seq_len=LENGTH, **sizes)
        return measure_peak(
            recipe(tmp_path / str(batch), home / "texts.jsonl", logging__report_throughput=False, **settings)
        )

    assert peak(512) < 1.2 * peak(64)
