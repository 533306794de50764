"""Images as users have them, their classes, their augmentation and the model's processor."""

import json
import shutil
import unicodedata

import numpy as np
import pyarrow
import pytest
import torch
import transformers as hf
from PIL import Image
from pyarrow import parquet

from tests.runs import At, lines
from tests.tasks.image_inputs import AUGMENT, CLASSES, image_recipe, picture, write_classes, write_image_inputs
from trainer import UserError
from trainer.build_options import BuildOptions, Stage
from trainer.cli.main import main
from trainer.tasks import build_partly, build_trainer
from trainer.tasks.augmentation import Augmentation
from trainer.tasks.images import open_image


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_image_inputs(folder)
    return folder


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data")


@pytest.fixture
def args(home, data, tmp_path):
    return lambda model="vit", **changes: image_recipe(tmp_path / "run", data, home / model, **changes)


def load(args, train=False):
    """The trainer, and its data's pixels and labels as one batch."""
    args.data.shuffle, args.train.global_batch_size = False, 64
    trainer = build_partly(args, BuildOptions(Stage.TOKENIZER))
    trainer.split_into_micro_batches = lambda sequences: [[example for each in sequences for example in each]]
    return trainer, trainer.build_dataloader(args.data.train, train).next().micro_batches[0].batch


def test_litter_links_and_odd_names_change_nothing(args, data, tmp_path, caplog):
    clean = load(args())[1]
    for name in (".DS_Store", "ant/.DS_Store", "ant/._00.png", "bee/Thumbs.db", "__MACOSX/ant/._03.png", "classes.txt"):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(b"\0\1")
    shutil.copytree(data / "cat", data / "cat" / ".ipynb_checkpoints")
    (data / "ant" / "00.png").rename(data / "ant" / "00.PNG")
    (data / "bee" / "later").mkdir()
    (data / "bee" / "10.png").rename(data / "bee" / "later" / "10.png")
    (data / "cat").rename(tmp_path / "elsewhere")
    (data / "cat").symlink_to(tmp_path / "elsewhere")
    torch.testing.assert_close(load(args())[1], clean, atol=0, rtol=0)
    assert "left out" not in caplog.text


def test_what_is_left_out_is_named(args, data, caplog):
    (data / "dog").mkdir()
    (data / "ant" / "film.mp4").touch()
    picture(0).save(data / "loose.png")
    assert len(load(args())[1]["labels"]) == 11
    assert all(name in caplog.text for name in ("dog", "film.mp4", "loose.png"))


def test_rows_with_paths_or_bytes_give_what_the_folders_do(args, data, tmp_path):
    expected, paths = load(args())[1], sorted(data.glob("*/*.png"))
    (data / "rows.csv").write_text("file,kind\n" + "".join(f"{p.relative_to(data)},{p.parent.name}\n" for p in paths))
    rows = [{"image": {"bytes": p.read_bytes(), "path": p.name}, "label": CLASSES.index(p.parent.name)} for p in paths]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with pytest.raises(UserError, match=r"(?s)data.columns: \{image: file, label: kind\}.*format: images"):
        load(args())
    for changes in (
        {"data__columns": {"image": "file", "label": "kind"}},
        {"data__train": {"path": str(data), "format": "images"}},
        {"data__train": tmp_path / "rows.parquet", "task__labels": CLASSES},
    ):
        torch.testing.assert_close(load(args(**changes))[1], expected, atol=0, rtol=0)


def test_a_folder_of_splits_is_not_taken_for_classes(args, tmp_path):
    for split in ("train", "val"):
        write_classes(tmp_path / "splits" / split)
    with pytest.raises(UserError, match=r"holds train and val.* such as .*splits/train\."):
        load(args(data__train=tmp_path / "splits"))


def test_every_kind_of_pixel_and_an_exif_turn_give_the_same_picture(tmp_path):
    grey = picture(0).convert("L")
    values, turn = np.asarray(grey), Image.Exif()
    turn[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=turn)
    for mode in ("L", "LA", "P", "RGBA"):
        grey.convert(mode).save(tmp_path / f"{mode}.png")
    for name in ("16.png", "16.tiff", "16.pgm"):
        Image.fromarray(values.astype(np.uint16) * 257).save(tmp_path / name)
    Image.fromarray(values / np.float32(255)).save(tmp_path / "float.tiff")
    grey.convert("CMYK").save(tmp_path / "cmyk.tiff")
    for path in tmp_path.iterdir():
        assert np.array_equal(open_image(str(path)), grey.convert("RGB")), path.name


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(path.with_name("00.png").read_bytes()[:200]), "cannot be read"),
        (lambda path: path.symlink_to("gone.png"), "No such file"),
        (lambda path: Image.new("1", (9000, 9000)).save(path), "Scale it down"),
        (lambda path: Image.new("1", (1, 60000)).save(path), "Crop it"),
        (lambda path: Image.new("F", (4, 4), -1000).save(path, "tiff"), "8 or 16 bits"),
    ],
)
def test_a_bad_image_is_named_before_training_and_can_be_skipped(args, data, write, cause):
    write(data / "ant" / "bad.png")
    with pytest.raises(UserError, match=rf"ant:5: the image .*bad\.png.*{cause}"):
        load(args())
    assert len(load(args(data__skip_bad_rows=True))[1]["labels"]) == 11


@pytest.mark.parametrize("listed", [False, True])
def test_a_resume_notices_a_replaced_image_but_not_a_moved_one(args, data, tmp_path, listed):
    def train(folder, stop, callbacks=(), **changes):
        source = folder / "rows.csv" if listed else folder
        changes |= dict(train__num_epochs=2, train__stop_after_steps=stop, checkpoint__save_hf_weights=False)
        build_trainer(args(data__train=source, **changes), callbacks).train()

    if listed:
        paths = sorted(data.glob("*/*.png"))
        (data / "rows.csv").write_text(
            "image,label\n" + "".join(f"{p.relative_to(data)},{p.parent.name}\n" for p in paths)
        )
    train(data, 1)
    moved = shutil.copytree(data, tmp_path / "moved")
    train(moved, 2)
    picture(0).rotate(180).save(moved / "ant" / "00.png")
    with pytest.raises(UserError, match="no longer gives the examples"):
        train(moved, 3)
    replace = At("on_step_end", 3, lambda _: picture(0).save(moved / "ant" / "00.png"))
    with pytest.raises(UserError, match=r"00\.png' has changed since it was cached"):
        train(moved, None, [replace], data__changed_at_step=2)


def test_only_training_is_augmented_and_evaluation_has_the_processors_own_pixels(args, home, data):
    processor = hf.AutoImageProcessor.from_pretrained(home / "convnext")
    expected = processor([Image.open(path) for path in sorted(data.glob("*/*.png"))], return_tensors="pt").pixel_values
    assert torch.equal(load(args("convnext", task__augment=AUGMENT))[1]["pixel_values"], expected)
    assert torch.equal(load(args("convnext"), train=True)[1]["pixel_values"], expected)
    first, again = (
        load(args("convnext", task__augment=AUGMENT, data__num_workers=workers), train=True)[1]["pixel_values"]
        for workers in (0, 1)
    )
    assert torch.equal(first, again) and (first != expected).flatten(1).any(1).all()


def test_each_augmentation_stays_within_its_setting():
    x, y = np.meshgrid(np.arange(100), np.arange(100))
    ramps = Image.fromarray(np.stack([x + 50, y + 50, 0 * x + 100], -1).astype(np.uint8))

    def drawn(image=ramps, **settings):
        apply = Augmentation(**settings).apply
        return np.stack([apply(image, torch.Generator().manual_seed(seed)) for seed in range(100)]).astype(float)

    areas = np.ptp(drawn(crop=0.3), axis=(1, 2))[:, :2].prod(1) / 99**2
    assert 0.28 < areas.min() < 0.4 and 0.9 < areas.max() <= 1
    assert 35 < (drawn(flip=True)[:, 0, 0, 0] == 149).sum() < 65
    turned = drawn(rotate=30)
    angles = np.degrees(np.arcsin((turned[:, 50, 85, 1] - turned[:, 50, 15, 1]) / 70))
    assert -32 < angles.min() < -25 and 25 < angles.max() < 32
    greys = drawn(Image.new("RGB", (4, 4), (100, 100, 100)), color=0.2)
    assert 79 <= greys.min() < 84 and 116 < greys.max() <= 120


def test_the_classes_are_the_models_own_only_if_the_data_has_most_of_them(args, data):
    def classes(own):
        config = {"id2label": dict(enumerate(own)), "label2id": {}}
        return list(load(args(model__config=config))[0].model_config.id2label.values())

    assert classes(["cat", "dog", "bee", "ant"]) == ["cat", "dog", "bee", "ant"]
    assert classes([*"defghij", *CLASSES]) == CLASSES
    (data / "bee").rename(data / unicodedata.normalize("NFD", "bée"))
    assert classes(["x", "y"]) == ["ant", "bée", "cat"]


@pytest.mark.parametrize("nested", [False, True])
def test_the_export_has_the_runs_processor_and_the_run_speaks_of_examples(args, home, tmp_path, caplog, nested):
    source = shutil.copytree(home / "resnet", tmp_path / "source")
    if nested:
        settings = json.loads((source / "preprocessor_config.json").read_text())
        (source / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    changes = dict(task__processor={"size": 24}, train__activation_checkpointing=True)
    build_trainer(args(source, **changes)).train()
    run = tmp_path / "run"
    assert "a batch of 4 examples in 1 micro-batch of up to 4" in caplog.text and "tokens" not in caplog.text
    assert [record["examples"] for record in lines(run / "metrics.jsonl")] == [4, 4, 3]
    assert main(["report", str(run)]) == 0
    assert "Median examples/s" in (page := (run / "report.html").read_text()) and "tokens" not in page.lower()
    shutil.rmtree(source)
    assert main(["export", str(run / "checkpoints" / "step_3"), str(tmp_path / "out")]) == 0
    for folder in (run / "hf" / "latest", tmp_path / "out"):
        assert hf.AutoImageProcessor.from_pretrained(folder)(picture(0)).pixel_values[0].shape == (3, 24, 24)


def test_a_resume_refuses_a_source_whose_processor_was_edited(args, home, tmp_path):
    source = shutil.copytree(home / "vit", tmp_path / "source")
    build_trainer(args(source, train__stop_after_steps=1)).train()
    hf.AutoImageProcessor.from_pretrained(source, image_mean=[0, 0, 0]).save_pretrained(source)
    with pytest.raises(UserError, match=r"task\.processor\.image_mean"):
        build_trainer(args(source)).train()


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ({"sise": 8}, r"task\.processor\.sise is not a setting of ViTImageProcessor"),
        ({"size": 32}, "32 x 32 pixels, which the model refuses"),
        ({"do_resize": False}, "must give all images one size"),
        ({"size": {"wide": 3}}, "refused by transformers"),
    ],
)
def test_a_processor_that_cannot_work_is_refused_at_the_start(args, processor, message):
    with pytest.raises(UserError, match=message):
        build_trainer(args(task__processor=processor))


def test_a_text_model_and_packing_are_refused(args):
    with pytest.raises(UserError, match="must be one that can classify images"):
        build_trainer(args(model__name_or_path=None, model__config={"model_type": "bert"}))
    with pytest.raises(UserError, match=r"data\.packing is for text"):
        build_trainer(args(data__packing=True))


def test_held_out_images_are_not_augmented(args):
    plain = load(args())[1]["pixel_values"]
    trainer = build_trainer(args(task__augment=AUGMENT, data__eval_fraction=0.3))
    for loader, unchanged in ((trainer.train_dataloader, False), (trainer.eval_dataloaders[""], True)):
        images = [image for step in loader for micro in step.micro_batches for image in micro.batch["pixel_values"]]
        assert {any(torch.equal(image, each) for each in plain) for image in images} == {unchanged}


def test_flops_are_those_of_the_layers_that_an_image_passes(args):
    config = {"model_type": "convnext", "num_stages": 1, "hidden_sizes": [8], "depths": [1]}
    trainer = build_trainer(args(model__name_or_path=None, model__config=config, task__processor={"size": 16}))
    places, stem, depthwise, mlp, head = 4 * 4, 3 * 16 * 8, 49 * 8, 2 * 8 * 32, 8 * 3
    assert trainer.image_flops == 2 * (2 * places * stem + 3 * (places * (depthwise + mlp) + head))
    assert trainer.args.train.micro_batch_size == 256
