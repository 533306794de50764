"""Tiny models, data and recipes for seq2seq, masked_lm, regression and multi-label classification."""

import random
from dataclasses import dataclass, field

import torch
import transformers as hf

from tests.runs import recipe
from tests.tasks.inputs import CLASSES, SMALL, save_encoder, write_jsonl

BATCH = 5  # of eleven rows: three ranks get uneven shares, and in the last step two get none
LETTERS = "abcdefgh"
IDS = dict(vocab_size=32, pad_token_id=0, eos_token_id=1)
T5 = dict(IDS, d_model=16, d_kv=6, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
BART = dict(IDS, d_model=16, dropout=0.0, init_std=0.2, max_position_embeddings=64, decoder_start_token_id=1)
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
BERT = dict(SMALL, vocab_size=32, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, pad_token_id=0)
SEQ2SEQ = {
    "t5": ("t5", T5),
    "flan": ("t5", dict(T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False)),
    "bart": ("bart", BART),
    "mbart": ("mbart", BART),
    "marian": ("marian", dict(BART, decoder_start_token_id=0)),
    "m2m": ("m2m_100", dict(BART, attention_dropout=0.0, encoder_layerdrop=0.0, decoder_layerdrop=0.0)),
}
MASKED = {
    "masked_bert": ("bert", BERT),
    "roberta": ("roberta", dict(BERT, max_position_embeddings=66)),
    "distilbert": (
        "distilbert",
        dict(vocab_size=32, dim=16, hidden_dim=24, n_layers=2, n_heads=2, dropout=0.0, attention_dropout=0.0),
    ),
    "modernbert": (
        "modernbert",
        dict(SMALL, **IDS, bos_token_id=2, cls_token_id=2, sep_token_id=3, local_attention=4),
    ),
    "convbert": ("convbert", dict(BERT, embedding_size=16)),
}


@dataclass
class Case:
    trainer: str
    model: str
    dropout: dict
    settings: dict = field(default_factory=dict)


LORA = {"model__lora__r": 2, "model__lora__alpha": 6}
RECOMPUTE = {"train__activation_checkpointing": True}
T5_DROPOUT, BART_DROPOUT = {"model__config__dropout_rate": 0.2}, {"model__config__dropout": 0.2}
BERT_DROPOUT = {"model__config__hidden_dropout_prob": 0.2}
LAYERDROP = {"model__config__encoder_layerdrop": 0.4, "model__config__decoder_layerdrop": 0.4}
CASES = {
    "t5": Case("seq2seq", "t5", T5_DROPOUT, RECOMPUTE),
    "flan": Case("seq2seq", "flan", T5_DROPOUT),
    "flan_lora": Case("seq2seq", "flan", {"model__lora__dropout": 0.2}, LORA),
    "bart": Case("seq2seq", "bart", BART_DROPOUT | LAYERDROP),
    "mbart": Case("seq2seq", "mbart", BART_DROPOUT),
    "marian": Case("seq2seq", "marian", BART_DROPOUT),
    "marian_lora": Case("seq2seq", "marian", BART_DROPOUT, LORA),
    "m2m": Case("seq2seq", "m2m", BART_DROPOUT),
    "bert": Case("masked_lm", "masked_bert", BERT_DROPOUT, RECOMPUTE),
    "roberta_lora": Case("masked_lm", "roberta", BERT_DROPOUT, LORA),
    "distilbert": Case("masked_lm", "distilbert", BART_DROPOUT),
    "modernbert": Case("masked_lm", "modernbert", {"model__config__mlp_dropout": 0.2}),
    "convbert": Case("masked_lm", "convbert", BERT_DROPOUT),
    "regression": Case("sequence_classification", "bert", BERT_DROPOUT, {"data__columns": {"label": "score"}}),
    "multi_label": Case("sequence_classification", "bert", BERT_DROPOUT, {"data__columns": {"label": "tags"}}),
}
FAMILIES = ("t5", "bert", "regression", "multi_label")
MAIN = (*FAMILIES, "bart")
"""BART's LayerDrop is one more kind of dropout."""


def write_text_inputs(home):
    save_encoder(home / "bert")
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{letter}" for letter in LETTERS)]
    t5_tokenizer = hf.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    tokenizers = t5_tokenizer, hf.AutoTokenizer.from_pretrained(home / "bert")
    kinds = zip((SEQ2SEQ, MASKED), (hf.AutoModelForSeq2SeqLM, hf.AutoModelForMaskedLM), tokenizers, strict=True)
    for models, auto_class, tokenizer in kinds:
        for name, (model_type, settings) in models.items():
            torch.manual_seed(0)
            model = auto_class.from_config(hf.AutoConfig.for_model(model_type, **settings))
            if name == "flan":  # as it is published
                model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
                model.config.tie_word_embeddings = False
                del model.all_tied_weights_keys["lm_head.weight"]
            model.save_pretrained(home / name)
            tokenizer.save_pretrained(home / name)
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(LETTERS, k=draw.randint(1, most)))

    rows = [{"text": words(20), "prompt": words(9), "completion": words(5)} for _ in range(11)]
    for row in rows:
        row |= {"score": draw.randint(0, 6) / 7, "tags": draw.sample(CLASSES, draw.randint(0, 3))}
    write_jsonl(home / "texts.jsonl", rows)
    return home


def recipe_for(home, name, run, data="texts.jsonl", **changes):
    case = CASES[name]
    settings = {"trainer": case.trainer, "model__tokenizer": None, "train__global_batch_size": BATCH}
    settings |= {"data__max_seq_len": 32, "logging__report_throughput": False}
    return recipe(home / run, home / data, home / case.model, **settings | case.settings | changes)
