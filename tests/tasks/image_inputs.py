"""Tiny image classifiers, pictures and episodes, and the recipes that train on them."""

import json

import numpy as np
import torch
import transformers as hf
from PIL import Image

from examples import flow_policy
from tests.runs import recipe

CLASSES = ["ant", "bee", "cat"]
POLICY = f"{flow_policy.__file__}:PolicyTrainer"
POLICY_TASK = {"observation_size": 3, "action_size": 2, "horizon": 4, "width": 16, "depth": 2, "sampling_steps": 3}
AUGMENT = {"crop": 0.5, "flip": True, "rotate": 20, "color": 0.3}
ATTENDING = dict(image_size=16, patch_size=4, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
STAGES = dict(hidden_sizes=[8, 16], depths=[1, 1])
CROPPING = {"size": {"shortest_edge": 16}}
MODELS = {
    "vit": (dict(ATTENDING, intermediate_size=32), hf.ViTImageProcessorPil, {"size": {"height": 16, "width": 16}}),
    "dinov2": (ATTENDING, hf.BitImageProcessorPil, CROPPING | {"crop_size": {"height": 12, "width": 12}}),
    "convnext": (dict(STAGES, num_stages=2, layer_scale_init_value=0.5), hf.ConvNextImageProcessorPil, CROPPING),
    "resnet": (dict(STAGES, embedding_size=8), hf.ConvNextImageProcessorPil, CROPPING),
}


def write_image_inputs(home):
    """Each model has five classes of its own, but DINOv2, which is published without a head."""
    for name, (sizes, processor, settings) in MODELS.items():
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(name, num_labels=5, initializer_range=0.2, **sizes)
        auto_class = hf.AutoModel if name == "dinov2" else hf.AutoModelForImageClassification
        auto_class.from_config(config).save_pretrained(home / name)
        processor(**settings).save_pretrained(home / name)
    write_classes(home / "pictures")
    draw = np.random.default_rng(0)
    episodes = [
        {
            "observations": draw.normal([997, -3, 7], [2, 0.5, 0], (frames, 3)).tolist(),
            "actions": draw.normal([40, 0], [10, 0.1], (frames, 2)).tolist(),
        }
        for frames in (6, 2, 3)
    ]
    (home / "episodes.jsonl").write_text("".join(json.dumps(episode) + "\n" for episode in episodes))


def picture(number):
    """Smooth, and of a size of its own."""
    corners = np.random.default_rng(number).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(corners).resize((20 + number, 31 - number), Image.Resampling.BILINEAR)


def write_classes(folder):
    """Eleven pictures."""
    for number in range(11):
        (folder / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / CLASSES[number % 3] / f"{number:02}.png")
    return folder


def image_recipe(run, data, model, **changes):
    return recipe(run, data, model, **{"trainer": "image_classification", "model__tokenizer": None, **changes})


def policy_recipe(run, data, **changes):
    settings = {"trainer": POLICY, "task": dict(POLICY_TASK), "ema": {"enabled": True, "decay": 0.5}}
    return recipe(run, data, model__tokenizer=None, model__config={}, **settings | changes)


def family_recipe(home, name, run, **changes):
    """`name` is the policy, or a model with an optional `_lora`. Five examples a step leave one for the last."""
    data = home / ("episodes.jsonl" if name == "policy" else "pictures")
    changes = {"data__eval": data, "train__global_batch_size": 5, **changes}
    if name == "policy":
        return policy_recipe(home / run, data, **changes)
    lora = {"model__lora": {"r": 2, "alpha": 6}} if name.endswith("_lora") else {}
    return image_recipe(home / run, data, home / name.removesuffix("_lora"), task__augment=AUGMENT, **lora, **changes)
