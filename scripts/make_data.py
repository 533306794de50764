"""Write the data that some recipes in configs/ read.

python scripts/make_data.py shapes data/shapes
python scripts/make_data.py digits data/digits
python scripts/make_data.py sums data/sums
python scripts/make_data.py reaching examples/reaching
python scripts/make_data.py preferences data/preferences --source data/gsm8k
python scripts/make_data.py shakespeare data/shakespeare --source input.txt
"""

import argparse
import json
import random
from collections.abc import Iterable, Mapping
from pathlib import Path

COLOURS = ("red", "green", "blue", "orange", "purple")
CORNERS = {"circle": 64, "square": 4, "triangle": 3}
PLACES = {"top left": (64, 64), "top right": (192, 64), "bottom left": (64, 192), "bottom right": (192, 192)}


def write_shapes(out: Path) -> None:
    """One coloured shape in each image, and a sentence about it. Every eighth row is text alone."""
    from PIL import Image, ImageDraw

    draw = random.Random(0)
    (out / "images").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 512), ("test", 64)):
        rows = []
        for number in range(count):
            colour, shape, place = (draw.choice(list(choices)) for choices in (COLOURS, CORNERS, PLACES))
            row = {"prompt": "What do you see?", "completion": f"A {colour} {shape} at the {place}."}
            if number % 8 == 7:
                row["prompt"] = f"Put this in a sentence: {shape}, {colour}, {place}"
            else:
                row["image"] = f"images/{split}-{number}.png"
                image = Image.new("RGB", (256, 256), "white")
                x, y = (centre + draw.randint(-12, 12) for centre in PLACES[place])
                ImageDraw.Draw(image).regular_polygon((x, y, draw.randint(28, 50)), CORNERS[shape], fill=colour)
                image.save(out / row["image"])
            rows.append(row)
        write_rows(out / f"{split}.jsonl", rows)


def write_digits(out: Path) -> None:
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels, in a folder for each class. Every fifth is held out."""
    from PIL import Image

    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit("The digits come with scikit-learn. Run: pip install scikit-learn") from None
    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = out / ("train" if number % 5 else "test") / str(digit)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / f"{number}.png")


def write_reaching(out: Path) -> None:
    """A scripted hand goes to a goal, curving left or right at random. It observes both places, in millimetres."""
    draw = random.Random(0)
    for split, count in (("train", 128), ("test", 16)):
        episodes = []
        for _ in range(count):
            hand, goal = (complex(draw.randint(200, 800), draw.randint(-300, 300)) for _ in range(2))
            curve = draw.choice([-0.5j, 0.5j])
            observations: list[list[int]] = []
            actions: list[list[int]] = []
            while not actions or abs(goal - hand) > 5:
                move = (goal - hand) * (1 + curve) / 2
                move *= min(1, 40 / max(1, abs(move)))
                observations.append([round(x) for x in (hand.real, hand.imag, goal.real, goal.imag)])
                actions.append([round(move.real), round(move.imag)])
                hand += complex(*actions[-1])
            episodes.append({"observations": observations, "actions": actions})
        write_rows(out / f"{split}.jsonl", episodes)


def write_sums(out: Path) -> None:
    """Every sum of two digits, after one worked example. A third are held out, each with its mirror image."""
    opening = [("system", "Add."), ("user", "12 + 11"), ("assistant", "23")]
    pairs = [(a, b) for a in range(10) for b in range(a + 1)]
    random.Random(0).shuffle(pairs)
    for split, own in (("test", pairs[: len(pairs) // 3]), ("train", pairs[len(pairs) // 3 :])):
        rows = []
        for a, b in sorted({*own, *((b, a) for a, b in own)}):
            turns = [{"role": role, "content": text} for role, text in (*opening, ("user", f"{a} + {b}"))]
            rows.append({"prompt": turns, "answer": a + b})
        write_rows(out / f"{split}.jsonl", rows)


def write_preferences(out: Path, gsm8k: Path) -> None:
    """GSM8K's answers, each against a copy that ends in a wrong number."""
    draw = random.Random(0)
    for name in ("train.jsonl", "test.jsonl"):
        rows = []
        for row in map(json.loads, (gsm8k / name).read_bytes().splitlines()):
            working, mark, result = row["answer"].rpartition("#### ")
            wrong = int(result.replace(",", "")) + draw.choice([-3, -2, -1, 1, 2, 3])
            rows.append({"prompt": row["question"], "chosen": row["answer"], "rejected": f"{working}{mark}{wrong}"})
        write_rows(out / name, rows)


def write_shakespeare(out: Path, source: Path) -> None:
    """The last tenth is held out."""
    text = source.read_bytes()
    out.mkdir(parents=True, exist_ok=True)
    (out / "train.txt").write_bytes(text[: len(text) * 9 // 10])
    (out / "val.txt").write_bytes(text[len(text) * 9 // 10 :])


def write_rows(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    without_source = {"shapes": write_shapes, "digits": write_digits, "reaching": write_reaching, "sums": write_sums}
    parser.add_argument("kind", choices=[*without_source, "preferences", "shakespeare"])
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--source", type=Path, help="GSM8K's folder, or the Shakespeare text")
    options = parser.parse_args()
    if options.kind in without_source:
        without_source[options.kind](options.out)
    elif options.source is None or not options.source.exists():
        parser.error(f"{options.kind} needs a --source that exists")
    else:
        (write_preferences if options.kind == "preferences" else write_shakespeare)(options.out, options.source)


if __name__ == "__main__":
    main()
