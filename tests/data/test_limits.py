"""Large data: the same tokens for less work, or a quick refusal. `scripts/measure_limits.py` has the full sizes."""

import ast
import csv
import gzip
import importlib.util
import inspect
import io
import random
import textwrap
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.data.samples import EOS, bytes_tokenizer, dataset_of, loaders_of, recipe, take_steps, tokens_of, write_rows
from trainer.data import (
    RowError,
    arrow_files,
    conversations,
    decoding,
    encode_text,
    epochs,
    long_chats,
    long_text,
    python_lists,
    steps,
    streaming,
)
from trainer.data.order import epoch_order, pack
from trainer.errors import UserError
from trainer.tasks import images

PROSE = inspect.getsource(textwrap)
TEXTS = {
    "prose": PROSE * 2,
    "one line": " ".join(PROSE.split()) * 2,
    "one letter": "e" * 30_001,
    "digits": "".join(random.Random(0).choices("0123456789", k=30_001)),
    "wide": "".join(random.Random(0).choices("語言 é🙂e", k=30_001)),
}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "wordpiece"])
def tokenizer(request):
    corpus = [PROSE, *(text[:200] for text in TEXTS.values())] * 3
    if request.param == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        learner = trainers.WordPieceTrainer
    else:
        backend, learner = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer
        is_bytes = request.param == "byte-level"
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if is_bytes else pre_tokenizers.Metaspace()
        backend.decoder = decoders.ByteLevel() if is_bytes else decoders.Metaspace()
    backend.train_from_iterator(corpus, learner(vocab_size=900, special_tokens=["<unk>", "</s>"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture
def small_windows(monkeypatch):
    for name, value in dict(SHORTEST_START=400, MARGIN_TOKENS=16, WHOLE_UP_TO=4000, WINDOW=4096, OVERLAP=256).items():
        monkeypatch.setattr(long_text, name, value)


@pytest.mark.parametrize("name", TEXTS)
def test_a_long_text_gets_the_tokens_of_the_whole(tokenizer, small_windows, name):
    text = TEXTS[name]
    whole = tokenizer.encode(text)
    assert long_text.tokenise_all(tokenizer, text).tolist() == whole
    (example,) = encode_text({"prompt": text[:9], "completion": text[9:]}, tokenizer, 64, 900)
    assert example["input_ids"].tolist() == [*whole, tokenizer.eos_token_id][:64]
    assert example.truncated == (len(whole) >= 64)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_pair_is_truncated_as_the_whole(tokenizer, small_windows, monkeypatch, side):
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    long, other = PROSE[:5000], TEXTS["one line"][:3000]
    for pair in ([long], [long, other], [other, long], [long, long], [long[:500], long], ["short", long]):
        parts = long_text.usable_parts(tokenizer, pair, 33)
        assert sum(map(len, parts)) < 2000
        assert tokenizer(*parts, truncation=True, max_length=33) == tokenizer(*pair, truncation=True, max_length=33)


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"])
def test_a_long_row_is_not_tokenised_far_beyond_its_use(monkeypatch, template):
    sizes, tokenise, tokenise_spans = [], long_text.tokenise, long_text.tokenise_spans
    monkeypatch.setattr(long_text, "tokenise", lambda t, text, **k: sizes.append(len(text)) or tokenise(t, text, **k))
    monkeypatch.setattr(long_text, "tokenise_spans", lambda *a: sizes.append(len(a[1])) or tokenise_spans(*a))
    (example,) = encode_text({"prompt": "q", "completion": "a" * 2_000_000}, bytes_tokenizer(template), 8, 258)
    prompt = [113, EOS] if template else [113]
    assert example["input_ids"].tolist() == [*prompt, *[97] * 7][:8] and example.truncated
    assert example["labels"].tolist() == ([-100] * len(prompt) + [97] * 7)[:8]
    assert sum(sizes) == 4 * 32_768


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
@pytest.mark.parametrize("kind", ["chat", "agent"])
def test_turns_far_beyond_the_limit_are_not_masked_and_change_no_token(monkeypatch, name, kind):
    source = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer, messages = bytes_tokenizer(source), []
    for number in range(40):
        answer = {"role": "assistant", "content": f"Answer {number}.", "reasoning_content": f"Thought {number}."}
        if kind == "chat" or number == 0:
            messages.append({"role": "user", "content": f"Question {number}?"})
        else:
            messages[-1] |= {"content": "", "tool_calls": [{"name": "look", "arguments": {"n": number}}]}
            messages.append({"role": "tool", "content": f"Result {number}."})
        messages.append(answer)
    (whole,) = encode_text({"messages": messages}, tokenizer, 600, 258)

    turns, build_chat = [], conversations.build_chat
    monkeypatch.setattr(long_chats, "FEWEST_TURNS", 3)
    monkeypatch.setattr(
        conversations, "build_chat", lambda given, *a: turns.append(len(given)) or build_chat(given, *a)
    )
    (short,) = encode_text({"messages": messages}, tokenizer, 600, 258)
    assert turns[0] < 30 and short.truncated and short.count_targets()
    assert all(short[field].tolist() == whole[field].tolist() for field in ("input_ids", "labels"))


def test_a_document_is_tokenised_in_windows(small_windows, monkeypatch):
    monkeypatch.setattr(long_text, "tokenise", lambda tokenizer, text, special: pytest.fail("whole") if text else [])
    assert long_text.tokenise_all(bytes_tokenizer(), TEXTS["wide"]).tolist() == list(TEXTS["wide"].encode())


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("a'\"\\,]) True"), inner),
    max_leaves=12,
)


@given(st.lists(LITERALS))
def test_a_long_python_list_is_read_as_python_reads_it(value):
    text = repr(value) + " " * python_lists.WHOLE_UP_TO
    assert python_lists.parse_python(text) == ast.literal_eval(text.strip()) == value


def test_a_long_cell_is_not_given_to_pythons_parser(tmp_path, monkeypatch):
    monkeypatch.setattr(ast, "literal_eval", None)
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["input_ids"], ["[" + "1, 2, " * 50_000 + "]"]])
    assert [token for ids, _ in tokens_of(tmp_path / "a.csv", 50_000) for token in ids] == [1, 2] * 50_000


@pytest.mark.parametrize("name", ["a.bin.gz", "a.parquet.zst", "a.npy.zst", "a.txt.gz", "a.jsonl.zst"])
def test_a_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "ALWAYS_UNPACKED", 1 << 20)
    compress = gzip.compress if name.endswith("gz") else zstandard.compress
    (tmp_path / name).write_bytes(compress(b" " * (40 << 20)))
    with pytest.raises(UserError, match=rf"{name}: its first [\d,]+ bytes unpack to .* unpack it yourself"):
        tokens_of(tmp_path / name)


def test_a_compressed_array_within_the_limit_is_read_in_either_order(tmp_path):
    array = np.arange(12, dtype=">u2").reshape(3, 4)
    for stored in (array, np.asfortranarray(array)):
        np.save(buffer := io.BytesIO(), stored)
        (tmp_path / "a.npy.gz").write_bytes(gzip.compress(buffer.getvalue()))
        assert [ids for ids, _ in tokens_of(tmp_path / "a.npy.gz")] == array.tolist()
    np.save(tmp_path / "a.npy", np.zeros((10**12, 0), np.uint16))
    with pytest.raises(UserError, match="it is empty"):
        tokens_of(tmp_path / "a.npy")


def test_a_parquet_row_beyond_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_files, "MAX_ROW_BYTES", 1 << 20)
    parquet.write_table(pyarrow.table({"input_ids": [np.ones(2 << 20, np.int8)]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet: a row unpacks to 2 MiB"):
        tokens_of(tmp_path / "a.parquet")


def test_an_image_beyond_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    Image.new("1", (8193, 8192)).save(tmp_path / "large.png")
    Image.new("RGBA", (4, 4)).save(tmp_path / "small.png")
    assert images.open_image(str(tmp_path / "small.png")).getpixel((0, 0)) == (255, 255, 255)
    monkeypatch.setattr(images, "MAX_ROW_PIXELS", 40)
    with pytest.raises(RowError, match="the row's images have more than the limit of 40 pixels"):
        images.open_images([str(tmp_path / "small.png")] * 3)
    monkeypatch.setattr(Image.Image, "convert", None)
    with pytest.raises(RowError, match=r"large\.png' has more than the limit of 67,108,864 pixels"):
        images.open_image(str(tmp_path / "large.png"))


def two_sources(tmp_path, weights, **data):
    draw, sources = random.Random(0), []
    for number, size in enumerate((31, 17)):
        path = write_rows(tmp_path / f"{number}.jsonl", [{"text": "x" * draw.randint(1, 30)} for _ in range(size)])
        sources.append({"path": path} | ({"weight": weights[number]} if weights else {}))
    args = recipe(sources, batch=3, cache_dir=str(tmp_path / "cache"), **data)
    return dataset_of(args, 32), args


@pytest.mark.parametrize("weights", [None, [0.3, 0.77]])
@pytest.mark.parametrize("packing, shuffle", [(False, True), (True, False), (True, True)])
def test_the_count_of_steps_is_that_of_planning_every_epoch(tmp_path, weights, packing, shuffle):
    dataset, args = two_sources(tmp_path, weights, packing=packing, shuffle=shuffle)
    orders = [np.concatenate([*epoch_order([31, 17], weights, 0 if shuffle else None, epoch)]) for epoch in range(250)]
    counts = [len(pack(dataset.lengths[o].tolist(), 32)[1]) - 1 if packing else len(o) for o in orders]
    assert loaders_of(dataset, args, limit=32)[0].count_steps(250) == sum(-(-count // 3) for count in counts)


def test_epochs_are_planned_only_when_reached_unless_that_alone_gives_their_length(tmp_path, monkeypatch):
    planned = []
    monkeypatch.setattr(steps, "epoch_order", lambda *given: planned.append(given[-1]) or epoch_order(*given))
    assert loaders_of(*two_sources(tmp_path, None))[0].count_steps(10**9) == 16 * 10**9
    assert loaders_of(*two_sources(tmp_path, [1, 3]))[0].count_steps(10**9) == 16 * 10**9
    assert planned == []

    monkeypatch.setattr(epochs, "REMEMBER_ABOVE", 0)
    dataset, args = two_sources(tmp_path, None, packing=True, cache_workers=1)
    first = loaders_of(dataset, args, limit=32)[0].count_steps(5)
    assert planned == [0, 1, 2, 3, 4]
    (later,) = loaders_of(dataset, args, limit=32)
    assert later.count_steps(5) == first and len(planned) == 5
    take_steps([later], first)
    assert planned[5:] == [0, 1, 2, 3, 4] and later.state_dict()["position"] == later.steps.counts[4]

    (note,) = (tmp_path / "cache").glob("*.steps")
    note.write_text(note.read_text().replace(str(later.steps.counts[4]), "1", 1))
    args.data.cache_workers = 2
    assert loaders_of(dataset, args, limit=32)[0].count_steps(5) == first
    with pytest.raises(UserError, match=r"train\.num_epochs is 1,000,000, .* set train\.max_steps=\d+000000 instead"):
        later.count_steps(10**6)


def test_a_lane_is_read_when_the_run_reaches_it(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"text": str(number)} for number in range(50)])
    args = recipe(path, streaming=True, lanes=2_000, shuffle=False)
    dataset, opened, read_records = dataset_of(args), [], streaming.read_records
    monkeypatch.setattr(streaming, "read_records", lambda *given: opened.append(1) or read_records(*given))
    steps = take_steps(loaders_of(dataset, args), 2)
    assert sorted(origin for step in steps for (origin,) in step) == [f"{path}:{line}" for line in range(1, 9)]
    assert len(opened) == 8
