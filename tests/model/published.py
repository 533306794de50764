"""A tiny checkpoint of any of transformers' model types, in the layout in which it is published, and its trials.

`scripts/sweep_models.py` runs the trials on every type, and the tests on the most used ones.
"""

import copy
import json
import re
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from callbacks import Callback
from tests.runs import PLAIN_SGD, count_labels, recipe, records, summed_loss, write_rows
from trainer import BaseTrainer

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MOST_USED = (
    *("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen2_5_vl", "mistral"),
    *("mistral3", "mixtral", "gemma2", "gemma3", "gemma4", "llama4", "phi3", "gpt_oss", "glm4_moe", "deepseek_v3"),
    "gpt2",
)
RATES = (0.0, 0.1, 0.1)
"""The first step's export must be the source, and the last one's the plain loop's."""
MAX_PARAMETERS = 20_000_000
VOCABULARY = 128
NOT_FOR_PEFT = "peft does not load the adapters that it saves for this type"
NOT_CAUSAL = "sees the tokens that it is to predict"

# The most that a setting may be, by its name.
LIMITS = {
    r"(text_|encoder_|decoder_|unpadded_)?vocab_size(_per_layer_input)?|vocabulary_size|codebook_size": VOCABULARY,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim).*|n_inner|d?_?ff|d_inner": 32,
    r"projector_(in|out)put_dim|vision_output_dim|projection_dim|position_embedding_size": 32,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|laurel_rank|(mamba_d_|ssm_)state(_size)?|state_size": 8,
    r"(moe_)?(n|num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?k|k)|top_k(_experts)?|experts_per_token|linear_num_(key_|value_)?heads": 2,
    r"n_group|topk_group|mamba_n_?groups|n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"linear_(key_|value_)?head_dim|(mamba_)?chunk_size|sliding_window": 16,
    r"num_kv_shared_layers|.*drop(out)?(_.*)?|.*pdrop|.*aux_loss_coef|.*jitter.*|.*_noise": 0,
}
DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth|conf_num_hidden_layers|num_blocks"
WIDTH = (
    r"(out_|output_|text_|vision_|projector_)?hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim"
    r"|mamba_d_ssm|lru_width|attention_hidden_size"
)
HEADS = r"(swa_)?(num|decoder|encoder)_attention_heads|n_heads?|num_heads|attention_heads"
KEY_HEADS = r"(swa_)?num_(global_)?(key_value|kv)_heads"
MIXER_HEADS = r"mamba_(n|num)_heads|n_mamba_heads"
# What the default config lacks, or what the rules above cannot know.
_HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}
SETTINGS = {
    "chameleon emu3": {"vocabulary_map": {"<image>": 120, "<|extra_200|>": 121}},
    "deepseek_v2 dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_mamba": {"hidden_size": 16},
    "glm46v glm4v glm4v_moe glmga": {"text_config": {"rope_parameters": _HALF_ROTARY, "num_attention_heads": 32}},
    "gemma3n_text": {"intermediate_size": [32] * 35},
    "helium hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "nemotron": {"num_key_value_heads": 8},
}


def auto_class(model_type):
    return AutoModelForImageTextToText if model_type in IMAGE_TEXT else AutoModelForCausalLM


def save_published(model_type, folder, dtype=torch.float32, key_heads=1):
    """With a tensor that transformers does not load, as for multi-token prediction, and a processor's file.

    It has two heads. Where the type has fewer key heads than heads, it gets `key_heads`.
    """
    problem = None
    for layers in (2, 4, 8):
        try:
            model = _build(model_type, layers, key_heads)
            break
        except Exception as error:
            problem = problem or error
    else:
        raise problem
    model.to(dtype).save_pretrained(folder)
    stored = load_file(Path(folder, "model.safetensors"))
    save_file({**stored, "mtp.extra.weight": torch.randn(3, 5).to(dtype)}, Path(folder, "model.safetensors"))
    Path(folder, "preprocessor_config.json").write_text('{"size": 8}')
    return Path(folder)


def try_type(model_type, source, work):
    """Train the checkpoint in `source`. An AssertionError says how it differs from a plain loop or from itself."""
    rows = write_rows(work / "rows.jsonl", count=2 * len(RATES), longest=24)
    changes = dict(PLAIN_SGD, train__global_batch_size=2, checkpoint__hf_steps=1, data__max_seq_len=24)
    changes["optimizer__max_grad_norm"] = 1.0  # or some types' steps would magnify rounding. The norms are compared.
    BaseTrainer(recipe(work / "run", work / "rows.jsonl", source, **changes), [_SetRates()]).train()
    assert_same_checkpoint(work / "run/hf/step_1", source)

    model, losses, norms = _plain_loop(model_type, source, rows)
    logged = records(work / "run")
    torch.testing.assert_close([each["loss"] for each in logged], losses, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close([each["grad_norm"] for each in logged], norms, atol=1e-4, rtol=1e-3)
    exported = load(model_type, work / "run/hf/latest")
    torch.testing.assert_close(dict(exported.named_parameters()), dict(model.named_parameters()), atol=1e-4, rtol=1e-3)
    assert _is_causal(model), NOT_CAUSAL


def try_type_in_bf16(model_type, source, work, **changes):
    """One step. The model's code must see each weight in the type that transformers gives it in bf16."""
    rows = write_rows(work / "rows.jsonl", count=2, longest=24)
    changes |= dict(train__global_batch_size=2, data__max_seq_len=24, train__precision="bf16", optimizer__lr=0.0)
    trainer = BaseTrainer(recipe(work / "bf16", work / "rows.jsonl", source, **changes))
    seen = watch_types(trainer.model)
    trainer.train()

    model = load(model_type, source, torch.bfloat16).train()
    expected = {name: weight.dtype for name, weight in model.named_parameters(remove_duplicate=False)}
    seen = {name.replace(".base_layer", ""): dtype for name, dtype in seen.items() if ".lora_" not in name}
    wrong = {name: dtype for name, dtype in seen.items() if dtype != expected[name]}
    assert seen and not wrong, f"{len(wrong)} weights have another type, such as {next(iter(wrong.items()), None)}"
    loss = sum(summed_loss(model, row) for row in rows) / count_labels(rows)
    torch.testing.assert_close(records(work / "bf16")[0]["loss"], loss.item(), atol=0, rtol=0.01)


def try_type_with_lora(model_type, source, work):
    """Two steps with the default targets. peft must give the second one's loss with the first one's adapter."""
    rows = write_rows(work / "rows.jsonl", count=4, longest=24)
    changes = dict(PLAIN_SGD, train__global_batch_size=2, checkpoint__hf_steps=1, data__max_seq_len=24, model__lora={})
    changes |= dict(optimizer__name="adamw", optimizer__lr=0.01)
    BaseTrainer(recipe(work / "lora", work / "rows.jsonl", source, **changes)).train()

    model = load(model_type, source).train()
    before = sum(summed_loss(model, row) for row in rows[2:]).item() / count_labels(rows[2:])
    adapted = peft.PeftModel.from_pretrained(model, work / "lora/hf/step_1")
    model = adapted.get_base_model().train()
    after = sum(summed_loss(model, row) for row in rows[2:]).item() / count_labels(rows[2:])
    try:
        assert after != before, "the adapter changes nothing"
        torch.testing.assert_close(records(work / "lora")[1]["loss"], after, atol=1e-4, rtol=1e-4)
    except AssertionError:
        assert _peft_loads_its_own(adapted, work / "own"), NOT_FOR_PEFT
        raise


def _peft_loads_its_own(adapted, folder):
    adapted.save_pretrained(folder)
    return not adapted.load_adapter(folder, "again").missing_keys


def watch_types(model):
    """By name, the type that each weight had when its module last ran."""
    seen = {}
    for path, module in model.named_modules():

        def note(module, _, path=path):
            seen.update({name: weight.dtype for name, weight in module.named_parameters(path, recurse=False)})

        if module._parameters:
            module.register_forward_pre_hook(note)
    return seen


def load(model_type, folder, dtype=torch.float32):
    return auto_class(model_type).from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def assert_same_checkpoint(export, source):
    """The same tensors under the same names and types, the same architecture, and the same other files."""
    ours, theirs = (load_file(Path(folder, "model.safetensors")) for folder in (export, source))
    assert ours.keys() == theirs.keys(), f"names differ: {sorted(ours.keys() ^ theirs.keys())[:4]}"
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    ours, theirs = (json.loads(Path(folder, "config.json").read_text()) for folder in (export, source))
    assert (ours["architectures"], ours["model_type"]) == (theirs["architectures"], theirs["model_type"])
    for path in Path(source).glob("*processor*.json"):
        assert Path(export, path.name).read_bytes() == path.read_bytes()


class _SetRates(Callback):
    def on_pre_optimizer_step(self, state, **kwargs):
        for group in self.trainer.optimizer.param_groups:
            group["lr"] = RATES[state.global_step]


def _plain_loop(model_type, source, rows):
    model, losses, norms = load(model_type, source).train(), [], []
    with torch.device("meta"):  # `from_pretrained` thaws what a class freezes, such as sinusoidal positions
        outline = type(model)(copy.deepcopy(model.config))
    for name, parameter in outline.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    for step, rate in enumerate(RATES):
        batch = rows[2 * step : 2 * step + 2]
        loss = sum(summed_loss(model, row) for row in batch) / count_labels(batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        torch.optim.SGD(model.parameters(), lr=rate).step()
        model.zero_grad()
    return model, losses, norms


@torch.no_grad()
def _is_causal(model):
    first, second = (model.eval()(torch.tensor([[5, 6, 7, *end]]), use_cache=False) for end in ([8, 9], [20, 21]))
    return torch.allclose(first.logits[0, :3], second.logits[0, :3], atol=1e-5, rtol=1e-4)


def _build(model_type, layers, key_heads):
    settings = next((each for names, each in SETTINGS.items() if model_type in names.split()), {})
    config = _shrink(CONFIG_MAPPING[model_type](**copy.deepcopy(settings)), layers, key_heads)
    if hasattr(config, "is_decoder"):  # as an encoder's type has it where it is published as a causal model
        config.is_decoder = True
    config = AutoConfig.for_model(**_without_dropped_layers(config.to_dict()))  # as it will be read
    with torch.device("meta"):
        outline = auto_class(model_type).from_config(copy.deepcopy(config))
    if (size := sum(parameter.numel() for parameter in outline.parameters())) > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():  # so that no tensor is as a new model would have it
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        # Gemma 4 leaves attention's scale to its norms' weights. At 1 the softmax saturates, and magnifies rounding.
        for attention in (each for each in model.modules() if getattr(each, "scaling", None) == 1):
            if hasattr(attention, "q_norm"):
                attention.q_norm.weight.mul_(attention.head_dim**-0.5)
    if model_type not in IMAGE_TEXT:
        model(torch.tensor([[5, 6, 7]]), use_cache=False)
    elif not config.is_encoder_decoder and model.get_decoder() is not model:
        model.get_decoder()(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    return model


def _shrink(config, layers, key_heads):
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            is_text = config.get_text_config() is getattr(config, name)
            _shrink(getattr(config, name), layers if is_text else 2, key_heads)
    for pattern, limit in LIMITS.items():
        for name, value in _numbers(config, pattern).items():
            setattr(config, name, min(value, type(value)(limit)))
    for name, value in _numbers(config, r"(pad|bos|eos|decoder_start)_(token_id|index)").items():
        setattr(config, name, min(value, 2))
    # Fewer heads of the same size, since rotary settings depend on that size.
    heads = max(_numbers(config, HEADS).values(), default=0)
    widths = _numbers(config, WIDTH)
    width = getattr(config, "hidden_size", None) or max(widths.values(), default=0)
    if isinstance(width, int) and width > 64:
        own_head = _numbers(config, "head_dim|qk_rope_head_dim") and not _numbers(config, MIXER_HEADS)
        narrow = 2 * (width // heads) if heads and width % heads == 0 and not own_head else 64
        for name, value in {**widths, **_numbers(config, MIXER_HEADS)}.items():
            setattr(config, name, max(1, value * narrow // width))
        for name, value in _numbers(config, f"{HEADS}|{KEY_HEADS}").items():
            setattr(config, name, 2 if value >= heads else key_heads)
    # The first layers, up to where the config's lists have no new kind.
    for name, depth in _numbers(config, DEPTH).items():
        lists = {key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == depth}
        kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
        kept = min(depth, 8, max([layers, *(kinds.index(kind) + 1 for kind in kinds)]))
        setattr(config, name, kept)
        for key, value in lists.items():
            setattr(config, key, value[:kept])
    return config


def _without_dropped_layers(values):
    for part in (values, values.get("text_config") or {}):
        if part.get("per_layer_config"):
            layers = part["per_layer_config"].items()
            part["per_layer_config"] = {key: each for key, each in layers if int(key) < part["num_hidden_layers"]}
    return values


def _numbers(config, pattern):
    return {
        key: value for key, value in vars(config).items() if type(value) in (int, float) and re.fullmatch(pattern, key)
    }
