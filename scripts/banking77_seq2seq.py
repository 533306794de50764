"""Train configs/seq2seq.yaml briefly, and score its export with transformers alone.

python scripts/banking77_seq2seq.py data/banking77 outputs/banking77-t5
"""

import argparse
import csv
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from trainer import build_trainer, load_config

RECIPE = Path(__file__).resolve().parents[1] / "configs" / "seq2seq.yaml"
BATCH = 32


@torch.no_grad()
def score_export(folder: Path, rows: list[dict[str, str]]) -> dict[str, float]:
    """The model's own loss, and the share of greedy answers that are the label's text."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = tokens = right = 0
    for start in range(0, len(rows), BATCH):
        texts, intents = ([row[name] for row in rows[start : start + BATCH]] for name in ("text", "category"))
        inputs = tokenizer(texts, text_target=intents, padding=True, return_tensors="pt")
        labels = inputs.pop("labels")
        labels[labels == tokenizer.pad_token_id] = -100
        count = int((labels != -100).sum())
        total += model(**inputs, labels=labels).loss.item() * count
        tokens += count
        generated = model.generate(**inputs, max_new_tokens=labels.shape[1], do_sample=False)
        answers = tokenizer.batch_decode(generated, skip_special_tokens=True)
        right += sum(answer == intent for answer, intent in zip(answers, intents, strict=True))
    return {"loss": total / tokens, "exact_match": right / len(rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with train.csv and test.csv")
    parser.add_argument("output_dir", type=Path, help="a new folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.max_steps=313")
    parser.add_argument("--every", type=int, default=10, help="score every Nth row of test.csv (default: 10)")
    options = parser.parse_args()

    with open(options.data / "test.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:: options.every]
    options.output_dir.mkdir(parents=True)
    held_out = options.output_dir / "held_out.jsonl"
    held_out.write_text("".join(json.dumps(row) + "\n" for row in rows))

    # In fp32, so that the run's figures are comparable with the export's to the last digits.
    short = ["train.precision=fp32", "train.num_epochs=null", "train.max_steps=60"]
    args = load_config(RECIPE, [*short, *options.overrides])
    args.output_dir = str(options.output_dir / "run")
    args.data.train, args.data.eval = str(options.data / "train.csv"), str(held_out)
    trainer = build_trainer(args)
    before = trainer.evaluate()
    trainer.train()
    after = trainer.state.log_history[-1]
    figures = {
        name: {"loss": each["eval/loss"], "exact_match": each["eval/sequence_accuracy"]}
        for name, each in (("before", before), ("after", after))
    }
    figures["export"] = score_export(options.output_dir / "run" / "hf" / "latest", rows)
    print(json.dumps({**figures, "rows": len(rows), "cpu_seconds": round(time.process_time())}))


if __name__ == "__main__":
    main()
