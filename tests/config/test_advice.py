import re

import pytest

from tests.config.conftest import load, refusal


def test_an_unknown_key_is_told_with_its_file_line_and_nearest_key():
    message = refusal("optimizer:\n  learning_rate: 1e-4\n")
    assert message == "recipe.yaml:4: optimizer.learning_rate is not a setting. Did you mean optimizer.lr?"


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.max_step", "Did you mean train.max_steps?"),
        ("train.Max-Steps", "Did you mean train.max_steps?"),
        ("optimiser", "Did you mean optimizer?"),
        ("train.warmup_steps", "Did you mean scheduler.warmup_steps?"),
        ("train.weight_decy", "Did you mean optimizer.weight_decay?"),
        ("seed", "Did you mean train.seed?"),
        ("model.name", "Did you mean model.name_or_path?"),
        ("checkpoint.output_dir", "Did you mean output_dir?"),
        ("train.gradient_accumulation_steps", "train.global_batch_size"),
        ("logging.report_global_loss", "not needed"),
        ("optimizer.param_groups", "in optimizer.groups"),
        ("model.lora.modules_to_save", "Did you mean model.lora.train_modules?"),
        ("model.special_tokens", "Did you mean model.add_tokens?"),
        ("model.target_modules", "Did you mean model.lora.target_modules?"),
        ("optimizer.alpha", "Here you can set: name, lr"),
        ("data.group", "Here you can set: train, eval"),
        ("logging.project", "Did you mean wandb.project?"),
        ("train.max_completion_length", "Did you mean generation.max_new_tokens?"),
        ("generation.max_length", "Did you mean generation.max_new_tokens?"),
        ("train.num_generations", "set task.group_size"),
        ("debug.zzz", "Here you can set: check_nan_inf"),
    ],
)
def test_an_unknown_key_gets_advice(key, advice):
    message = refusal("", f"{key}=1")
    assert message.startswith(f"command line: {key} is not a setting. ")
    assert advice in message


@pytest.mark.parametrize(
    "key", ["load_in_4bit", "model.load_in_8bit", "train.activation_offloading", "optimizer.cpu_offload"]
)
def test_advice_on_saving_memory_can_be_followed(key):
    overrides = re.findall(r"\S+=\S+", refusal("", f"{key}=true").rstrip("."))
    args = load("", *overrides)
    assert (args.model.quantize and args.model.lora) or args.train.offload


def test_a_dotted_key_in_a_file_is_shown_how_to_nest():
    assert "indent `seed` under `train:`" in refusal("train.seed: 1")
