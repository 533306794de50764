"""Train configs/image_classification.yaml on scikit-learn's digits, and score its export with transformers alone.

python scripts/make_data.py digits data/digits
python scripts/digits.py data/digits outputs/digits
"""

import argparse
import json
import time
from pathlib import Path

from transformers import pipeline

from trainer import build_trainer, load_config

RECIPE = Path(__file__).resolve().parents[1] / "configs" / "image_classification.yaml"


def accuracy_of(export: Path, test: Path) -> float:
    paths = sorted(test.glob("*/*.png"))
    answers = pipeline("image-classification", str(export))([str(path) for path in paths], top_k=1, batch_size=32)
    return sum(answer[0]["label"] == path.parent.name for path, answer in zip(paths, answers, strict=True)) / len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with train/ and test/")
    parser.add_argument("output_dir", type=Path, help="a new folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.seed=1")
    options = parser.parse_args()

    args = load_config(RECIPE, options.overrides)
    args.output_dir = str(options.output_dir)
    args.data.train, args.data.eval = str(options.data / "train"), str(options.data / "test")
    trainer = build_trainer(args)
    before = trainer.evaluate()["eval/accuracy"]
    trainer.train()
    last = trainer.state.log_history[-1]
    exported = accuracy_of(options.output_dir / "hf" / "latest", options.data / "test")
    figures = {"before": before, "after": last["eval/accuracy"], "macro_f1": last["eval/macro_f1"], "export": exported}
    print(json.dumps({**figures, "cpu_seconds": round(time.process_time())}))
    if not before < last["eval/accuracy"] or abs(exported - last["eval/accuracy"]) > 1e-6:
        raise SystemExit("The accuracy did not improve, or the export's is another.")


if __name__ == "__main__":
    main()
