"""Records and rows from a file of any format."""

import itertools
from collections.abc import Iterator

from trainer.config.data import DataSource
from trainer.config.schema import Recipe
from trainer.data.arrow_files import read_arrow
from trainer.data.decoding import BLOCK, encoding_warning, open_bytes, open_lines, read_text
from trainer.data.image_folders import read_class
from trainer.data.json_files import can_seek_json, parse_json, read_json
from trainer.data.record import Mark, Record
from trainer.data.row import Row, RowError
from trainer.data.sources import File, find_sources, format_of
from trainer.data.tables import read_table
from trainer.data.token_files import read_tokens
from trainer.errors import UserError

PART_SIZE = 2 << 20
"""Characters of a text file that are tokenised together. A tokenizer needs a hundred times its text's memory."""
START = Mark()


def read_rows(args: Recipe, spec: DataSource, *, train: bool = True) -> Iterator[Row]:
    """Every row of `spec`, in the files' order. `train` picks a hub data set's default split."""
    for source in find_sources(args, spec, train=train or bool(args.data.eval_fraction)):  # both sides' split
        for file in source.files:
            for record in read_records(file, args.data.max_seq_len or 2048):
                try:
                    yield make_row(file, record)
                except RowError as error:
                    if not args.data.skip_bad_rows:
                        raise UserError(f"{file.name}:{record.line}: {error}") from None


def read_records(file: File, max_seq_len: int, mark: Mark = START, part_size: int = PART_SIZE) -> Iterator[Record]:
    """The file's records after `mark`. Blank lines are not records."""
    if file.hub:
        return (Record(n, row, 1024) for n, row in enumerate(file.hub.read(mark.records), mark.records + 1))
    kind = file.format or _recognise(file)
    if kind == "images":
        return itertools.islice(read_class(file.path), mark.records, None)
    if kind in ("parquet", "arrow"):
        return read_arrow(file, mark.records)
    if kind in ("npy", "bin"):
        return read_tokens(file, kind, mark.records, max_seq_len)
    if kind == "json":
        records = read_json(file, mark)
    else:
        whole = _read_document(file, part_size) if kind == "text" else read_table(file, "\t" if kind == "tsv" else ",")
        records = itertools.islice(whole, mark.records, None)
    first = (record._replace(warning=encoding_warning(file)) for record in itertools.islice(records, 1))
    return itertools.chain(first, records)


def can_seek(file: File) -> bool:
    """Whether `read_records` reaches a mark without reading all that comes before it."""
    kind = file.format or _recognise(file)
    if kind in ("parquet", "arrow", "npy", "bin"):
        with open_bytes(file) as stream:
            return stream.seekable()
    return kind == "hub" or (kind == "json" and can_seek_json(file))


def make_row(file: File, record: Record) -> Row:
    value = parse_json(record.value) if isinstance(record.value, bytes) else record.value
    if isinstance(value, RowError):
        raise value
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict):
        raise RowError('the row is not a JSON object, such as {"text": "..."}.')
    # Text files and token files have no columns of the user's to rename.
    has_columns = record.part is None and not hasattr(value.get("input_ids"), "dtype")
    row = Row(value, file.columns if has_columns else None, file.folder, f"{file.name}:{record.line}")
    row.part = record.part
    return row


def _recognise(file: File) -> str:
    kind = format_of(file.name)
    if kind not in (None, "text"):
        return kind
    with open_bytes(file) as stream:
        if stream.peek(6).startswith((b"PAR1", b"ARROW1")):
            return "arrow"
    with open_lines(file) as stream:
        first = stream.read(16 * BLOCK).lstrip().partition(b"\n")[0]
    try:
        is_json = first.startswith(b"{") and bool(parse_json(first))
    except RowError:
        is_json = False
    if is_json and kind == "text":
        raise UserError(
            f"{file.name}:1: the file is named as text but starts like JSON Lines. "
            "Say which it is: {path: ..., format: json} or {path: ..., format: text}."
        )
    return "json" if is_json else "text"


def _read_document(file: File, part_size: int) -> Iterator[Record]:
    lines: list[str] = []
    number, size, first = 1, 0, True
    for line in read_text(file):
        # Tokenizers split before a line's first word, so a cut there leaves the tokens as they were.
        if size >= part_size and (not line[0].isspace() or size >= 2 * part_size):
            text = "".join(lines)
            yield Record(number, {"text": text}, size, part=(first, False))
            lines, number, size, first = [], number + text.count("\n"), 0, False
        lines.append(line)
        size += len(line)
    if lines:
        yield Record(number, {"text": "".join(lines)}, size, part=(first, True))
