"""Whatever text is packed from, the pack holds it exactly, in order."""

import gzip
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import command, contents, peer, write_tar
from packed_texts import Bytes, chunks_in, ids_in, jsonl, sequences_in, some_texts, texts_in

import tarred_datasets as td
from tarred_datasets.packing.text import files as text_files
from tarred_datasets.packing.text import lines as text_lines
from tarred_datasets.packing.text import objects as text_objects
from tarred_datasets.packing.text import survey as text_survey

CODE = "    x = 1\n    y = 2\n"
TEXTS = [CODE, *some_texts(300)]
IDS = [f"d{n}" for n in range(len(TEXTS))]
RECORDS = [{"text": text, "id": own} for text, own in zip(TEXTS, IDS, strict=True)]
TOKENS = [[5, 70_000, 0], [1], list(range(40))]


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for module in (text_files, text_survey, text_objects):
        monkeypatch.setattr(module, "SLICE_BYTES", 1500)
    monkeypatch.setattr(text_objects, "_STAGED_WEIGHT", 1500)


def pack(source, out, **options):
    return td.pack_text(source, out, **{"tokenizer": Bytes(), "shard_tokens": 1000, "workers": 1} | options)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(records):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink, row_group_size=17)
    return sink.getvalue().to_pybytes()


FORMS = {
    "a.jsonl": jsonl(TEXTS),
    "crlf.jsonl": b"\xef\xbb\xbf" + jsonl(TEXTS).replace(b"\n", b"\r\n\r\n").rstrip(),
    "cr.jsonl": jsonl(TEXTS).replace(b"\n", b"\r"),
    "wide.json": jsonl(TEXTS).decode().encode("utf-16"),
    "a.jsonl.zst": zstd(jsonl(TEXTS)),
    "unnamed.zst": zstd(jsonl(TEXTS)),
    "unnamed": jsonl(TEXTS),
    "a.parquet": parquet(RECORDS),
    "part-0": parquet(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("way", ["{0}", "pipe:cat {0} | cat", "tar"])
def test_every_form_of_file_gives_its_texts_and_ids(tmp_path, name, way):
    (tmp_path / name).write_bytes(FORMS[name])
    source = write_tar(tmp_path / "a.tar", {name: FORMS[name]}) if way == "tar" else way.format(tmp_path / name)
    packed = pack(source, tmp_path / "out", id_field="id")
    assert (texts_in(packed), ids_in(packed), packed.samples) == (TEXTS, IDS, len(TEXTS))
    sizes = json.loads((tmp_path / "out/metadata.json").read_text())["tar_tokens"]
    assert all(700 < size < 1300 for size in sizes[:-1])


def test_a_command_is_read_as_what_it_prints(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(["one", "two"])))
    (tmp_path / "a.jsonl").write_text("plain\n")
    (tmp_path / "a.tsv").write_text("left\tright\n")
    commands = {
        "gzip -dc < {}/a.jsonl.gz -": ["one", "two"],
        "cat {}/a.jsonl": ["plain"],
        "cat {}/a.tsv | cat": ["left"],
    }
    for number, (line, expected) in enumerate(commands.items()):
        assert texts_in(pack(f"pipe:{line.format(tmp_path)}", tmp_path / str(number))) == expected


def test_a_command_that_prints_a_json_array_is_not_taken_for_text(tmp_path):
    (tmp_path / "a").write_text(json.dumps(RECORDS[:2]))
    with pytest.raises(td.ManifestError, match="one record on each line"):
        pack(f"pipe:cat {tmp_path}/a", tmp_path / "out")
    (tmp_path / "a").write_text("[1]\nA note.\n")
    assert texts_in(pack(f"pipe:cat {tmp_path}/a", tmp_path / "out")) == ["[1]", "A note."]


@pytest.mark.parametrize(
    "data",
    [b'{"text": "cut', b'{"text": "cut\n' + jsonl(TEXTS), jsonl(TEXTS)[20:], json.dumps(RECORDS, indent=1).encode()],
    ids=["alone", "end", "start", "indented"],
)
@pytest.mark.parametrize("way", ["{0}", "pipe:cat {0}"])
def test_json_with_a_broken_first_line_is_not_taken_for_text(tmp_path, data, way):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(td.ManifestError, match="line 1 is not a JSON object"):
        pack(way.format(tmp_path / "a"), tmp_path / "out")


@pytest.mark.parametrize("lines", [["{laughs} Yes.", "{}"], ['He wrote "text": twice.'], ["{", '"cells": []', "}"]])
def test_text_with_braces_or_quotes_stays_text(tmp_path, lines):
    (tmp_path / "a").write_text("\n".join(lines))
    assert texts_in(pack(tmp_path / "a", tmp_path / "out")) == lines


@pytest.mark.parametrize("form", ["jsonl", "parquet", "objects", pytest.param("dataset", marks=pytest.mark.slow)])
def test_a_null_field_gives_way_to_the_next_default(tmp_path, form):
    nothing = {"text": None, "messages": None, "input_ids": None, "attention_mask": None}
    given = [{"text": "a", "input_ids": [9]}] * 40 + [{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}]
    records = [nothing | own for own in [*given, {"input_ids": [7]}, {}]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "a.parquet").write_bytes(parquet(records))
    if form == "dataset":
        source = peer("datasets").Dataset.from_list(records)
    else:
        source = records if form == "objects" else tmp_path / f"a.{form}"
    packed = pack(source, tmp_path / "out")
    assert (sequences_in(packed), packed.filtered) == ([[257, 97, 258]] * 40 + [[5, 6], [7]], {"empty": 1})
    assert pack(source, tmp_path / "named", field="text").filtered == {"empty": 3}


def test_a_later_default_column_is_not_read_while_the_first_has_no_nulls(tmp_path, monkeypatch):
    (tmp_path / "a.parquet").write_bytes(parquet([{"text": "a", "input_ids": [9]}]))
    read, records = set(), text_files.arrow_records
    monkeypatch.setattr(text_files, "arrow_records", lambda batch: read.update(batch.schema.names) or records(batch))
    assert (texts_in(pack(tmp_path / "a.parquet", tmp_path / "out")), read) == (["a"], {"text"})


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.parquet"])
def test_a_member_that_fails_its_stored_checksum_is_not_packed(tmp_path, name):
    data = FORMS["a.parquet" if name == "a.parquet" else "a.jsonl"]
    tar = write_tar(tmp_path / "a.tar", {name: data, "last.txt": b"end"})
    assert command("index", tar, "--checksums", "--workers", 1).exit_code == 0
    assert pack(tar, tmp_path / "sound").samples == len(TEXTS) + 1
    with open(tar, "r+b") as file:
        file.seek(512 + data.index(b"x = 1"))
        file.write(b"z")
    with pytest.raises(td.ShardError, match=f"'{name}' in .* has changed since it was packed"):
        pack(tar, tmp_path / "damaged")


@pytest.mark.parametrize("fields", [{}, {"tgt_field": 1}])
def test_one_text_file_with_tabs_gives_both_sides(tmp_path, fields):
    (pairs := tmp_path / "fra.txt").write_text("Go.\tVa !\tA licence\nHi.\tSalut !\tA licence\n")
    packed = td.pack_translation(pairs, pairs, tmp_path / "out", tokenizer=Bytes(), **fields)
    assert texts_in(packed) == ["Go.", "Va !", "Hi.", "Salut !"]


def test_a_table_is_not_packed_as_its_names_or_with_its_commas_in_silence(tmp_path):
    with pytest.raises(ValueError, match="a Table gives its columns"):
        pack(pa.table({"the text": ["one"]}), tmp_path / "out")
    (tmp_path / "a.csv").write_text("id,text\n1,one\n")
    with pytest.warns(UserWarning, match="a.csv is not split at its commas"):
        pack(tmp_path / "a.csv", tmp_path / "out")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_large_plain_file_is_cut_without_losing_or_repeating_a_line(tmp_path, workers):
    lines = [*some_texts(200), "", "", "long\r" * 1000 + ".", *[""] * 2000, *some_texts(200, 1)]
    (tmp_path / "a.txt").write_bytes("\n".join(lines).encode())
    packed = pack(tmp_path / "a.txt", tmp_path / "out", workers=workers)
    assert (texts_in(packed), packed.filtered) == ([line for line in lines if line], {"empty": 2002})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", jsonl(TEXTS) + b"{\n", "a.jsonl, line 302 is not a JSON object"),
        ("a.txt", b"line\n" * 999 + b"caf\xe9", "a.txt, line 1000 is not UTF-8"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 has text that is not valid Unicode"),
        ("a.jsonl", b'{"input_ids": [1, -100]}', "line 1 has a list that is neither"),
        ("a.jsonl", b'{"input_ids": [1.5]}', "line 1 has a list that is neither"),
        ("a.json", json.dumps(RECORDS[:2]).encode(), "line 1 .* save it with one record on each line"),
        ("a.json", json.dumps(RECORDS[:2], indent=1).encode(), "line 1 .* Each line must hold one whole record"),
        ("a.parquet", parquet([{"messages": '[{"role": "user"}]'}]), "row 1 has a string under 'messages'"),
        ("a.parquet", FORMS["a.parquet"][:-20], "a.parquet is not sound Parquet"),
        ("a.parquet", parquet([{"body": "x"}]), r"has no column 'text', only \['body'\]"),
        (
            "a.parquet",
            parquet([{"input_ids": [n]} for n in [*range(999), None]]),
            "row 1000 has a list that is neither",
        ),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_place_before_anything_is_written(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(td.ManifestError, match=message):
        pack(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_whole_files_and_paragraphs_keep_their_white_space(tmp_path):
    files = {"a.py": CODE.encode(), "b.ipynb": b'{"cells": []}\r\n', "c.py": b" \n", "d.py": b"\ta\n\n\tb\n"}
    tar = write_tar(tmp_path / "a.tar", files)
    packed = pack(tar, tmp_path / "files", documents="file")
    assert (texts_in(packed), packed.filtered) == ([CODE, '{"cells": []}\r\n', "\ta\n\n\tb\n"], {"empty": 1})
    (tmp_path / "a.txt").write_text(f"{CODE}\n\tb \n")
    assert texts_in(pack(tmp_path / "a.txt", tmp_path / "paragraphs", documents="paragraph")) == [CODE[:-1], "\tb "]


def test_thousands_of_small_files_share_tars(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"{n}.txt": f"text {n}".encode() for n in range(2000)})
    packed = pack(tar, tmp_path / "out", shard_tokens=8000)
    assert (texts_in(packed), len(packed.shards)) == ([f"text {n}" for n in range(2000)], 3)


def test_a_compressed_file_is_gone_through_a_few_times_however_many_tars_it_gives(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl.zst").write_bytes(FORMS["a.jsonl.zst"])
    opened, stream_lines = [], text_lines.stream_lines
    monkeypatch.setattr(text_lines, "stream_lines", lambda *given: opened.append(given) or stream_lines(*given))
    assert len(pack(tmp_path / "a.jsonl.zst", tmp_path / "out", shard_tokens=300).shards) > 20
    assert len(opened) == 3  # To check it, to sample it, and to pack it.


class Indexed(torch.utils.data.Dataset):
    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, index):
        return RECORDS[index]


@pytest.mark.parametrize(
    "make", [lambda: TEXTS, lambda: iter(TEXTS), lambda: RECORDS, lambda: iter(RECORDS), Indexed], ids=range(5)
)
def test_any_iterable_is_packed(tmp_path, make):
    assert texts_in(pack(make(), tmp_path)) == TEXTS
    assert not list(tmp_path.glob(".*"))


def test_strings_that_name_files_stay_paths_and_a_text_is_never_a_command(tmp_path):
    (tmp_path / "my texts").write_text("one\n")
    assert texts_in(pack((str(path) for path in tmp_path.glob("my*")), tmp_path / "a")) == ["one"]
    assert texts_in(pack([[tmp_path / "my texts"], f"{tmp_path}/my t*"], tmp_path / "b")) == ["one", "one"]
    for typos in (["trian"], [str(tmp_path / "my texts"), "other texts"], ["my corpus.txt"]):
        with pytest.raises(td.ManifestError, match="No text file matches"):
            pack(typos, tmp_path / "c")
    prose = [f"pipe:touch {tmp_path}/ran", "is how a command is written"]
    assert (texts_in(pack(prose, tmp_path / "d")), (tmp_path / "ran").exists()) == (prose, False)


def test_ready_ids_are_stored_as_they_are_without_a_tokenizer(tmp_path):
    records = [{"input_ids": own, "text": "ignored"} for own in [*TOKENS, []]]
    (tmp_path / "a.parquet").write_bytes(parquet(records))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "lists.jsonl").write_text("\n".join(map(json.dumps, [*TOKENS, []])))
    objects = [records, [*TOKENS, []], map(np.array, [*TOKENS, []]), map(torch.tensor, [*TOKENS, []])]
    for number, source in enumerate([*sorted(tmp_path.iterdir()), *objects]):
        packed = td.pack_text(source, tmp_path / str(number))
        assert (sequences_in(packed), packed.filtered, packed.tokenizers) == (TOKENS, {"empty": 1}, [None])
    assert td.TarredSentenceDataset(None, packed.metadata, None)[0][0].tolist() == TOKENS[0]
    assert command("pack-text", tmp_path / "a.parquet", tmp_path / "cli").exit_code == 0
    with pytest.raises(td.ConfigError, match="stored as they are"):
        td.pack_text(TOKENS, tmp_path / "eos", special_tokens="eos")
    with pytest.raises(ValueError, match="Give either a tokenizer"):
        td.pack_text(TEXTS, tmp_path / "texts")


def test_texts_and_ids_keep_their_order_and_ids_follow_the_filters(tmp_path):
    records = [{"text": "ab"}, {"text": " "}, {"input_ids": [7]}, {"text": "too long"}, {"text": None}, {"text": "c"}]
    numbered = [own | {"meta": {"n": n}} for n, own in enumerate(records)]
    packed = pack(numbered, tmp_path / "out", id_field="meta.n", max_tokens=4)
    assert (sequences_in(packed), ids_in(packed)) == ([[257, 97, 98, 258], [7], [257, 99, 258]], [0, 2, 5])
    assert packed.filtered == {"empty": 2, "max_tokens": 1}
    with pytest.raises(td.ManifestError, match="Record 0 has no text or whole number under 'id'"):
        pack(records, tmp_path / "other", id_field="id")


def test_pairs_come_from_sides_that_are_cut_differently_or_from_one_iterable(tmp_path):
    sources, targets = some_texts(300, 1), some_texts(300, 2)
    (tmp_path / "src.jsonl").write_bytes(jsonl(sources, "src"))
    (tmp_path / "tgt0.gz").write_bytes(gzip.compress("\n".join(targets[:77]).encode()))
    (tmp_path / "tgt1").write_text("\n".join(targets[77:]))
    rows = list(zip(sources, targets, IDS, strict=False))
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in [("en", "fr", "id"), *rows]))
    tuples, dicts = iter(rows), ({"t": {"en": source, "fr": target}, "id": own} for source, target, own in rows)
    for number, (*sides, fields) in enumerate(
        [
            (tmp_path / "src.jsonl", tmp_path / "tgt*", {"id_field": "id"}),
            (tmp_path / "a.tsv", tmp_path / "a.tsv", {"src_field": "en", "tgt_field": "fr", "id_field": "id"}),
            (tuples, tuples, {"id_field": 2}),
            (dicts, dicts, {"src_field": "t.en", "tgt_field": "t.fr", "id_field": "id"}),
        ]
    ):
        packed = td.pack_translation(*sides, tmp_path / str(number), tokenizer=Bytes(), shard_tokens=2000, **fields)
        assert (texts_in(packed)[::2], texts_in(packed)[1::2], ids_in(packed)) == (sources, targets, IDS[:300])


@pytest.mark.parametrize(("special_tokens", "ends"), [(None, [257, 258]), ("eos", [258]), ("none", [])])
def test_an_evaluation_set_keeps_every_pair(tmp_path, special_tokens, ends):
    (tmp_path / "src").write_text("a\n\nb\n")
    (tmp_path / "tgt").write_text("\nc\nd\n")
    sides, options = (tmp_path / "src", tmp_path / "tgt"), {"tokenizer": Bytes(), "special_tokens": special_tokens}
    packed = td.pack_translation(*sides, tmp_path / "out", keep_all=True, src_prefix=">", **options)
    assert (texts_in(packed), packed.filtered, sequences_in(packed)[1]) == ([">a", "", ">", "c", ">b", "d"], {}, ends)
    assert len(td.TarredTranslationDataset(None, packed.metadata, None, None)) == 3
    with pytest.raises(ValueError, match="keep_all cannot go with clean"):
        td.pack_translation(*sides, tmp_path / "other", keep_all=True, clean=True, **options)


def test_memory_does_not_grow_with_the_input(tmp_path):
    def peak(count):
        (tmp_path / "a.txt.gz").write_bytes(gzip.compress((b"x" * 19_999 + b"\n") * count, 1))
        tracemalloc.start()
        try:
            pack(tmp_path / "a.txt.gz", tmp_path / str(count), tokenizer=Lengths(), shard_tokens=100)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    class Lengths:
        def text_to_ids(self, text):
            return [len(text)] * 2

    small = peak(300)
    # The input is 24 MB larger. A table of Python's own may grow by megabytes in any one run, so there are two.
    assert any(peak(count) < small + (4 << 20) for count in (1500, 1501))


@pytest.mark.slow
def test_hugging_face_datasets(tmp_path):
    datasets = peer("datasets")
    dataset = datasets.Dataset.from_list(RECORDS)
    shuffled = dataset.shuffle(seed=0).with_format("torch")
    cases = [
        (dataset, TEXTS),
        (shuffled, list(shuffled["text"])),
        (dataset.to_iterable_dataset(), TEXTS),
        (
            dataset.with_transform(lambda rows: rows | {"text": [own.upper() for own in rows["text"]]}),
            [*map(str.upper, TEXTS)],
        ),
    ]
    for number, (source, expected) in enumerate(cases):
        packed = pack(source, tmp_path / str(number), id_field="id", workers=2)
        assert (texts_in(packed), sorted(ids_in(packed))) == (expected, sorted(IDS))
    assert sequences_in(td.pack_text(datasets.Dataset.from_dict({"input_ids": TOKENS}), tmp_path / "ids")) == TOKENS
    with pytest.raises(ValueError, match="one split"):
        pack(datasets.DatasetDict({"train": dataset}), tmp_path / "splits")


@pytest.mark.slow
def test_conversations_are_stored_whole_with_their_masks(tmp_path):
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [
        [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"{n}!" * n}] for n in range(1, 30)
    ]
    records = [{"messages": own} for own in chats]
    (tmp_path / "a.parquet").write_bytes(parquet(records))
    packed = pack(tmp_path / "a.parquet", tmp_path / "out", tokenizer=tokenizer, shard_tokens=500)
    assert sequences_in(packed) == [tokenizer.apply_chat_template(own, return_dict=False) for own in chats]
    labels = [own["tokens"][np.unpackbits(own["mask"], count=len(own["tokens"])) == 1] for own in chunks_in(packed)]
    assert tokenizer.decode(np.concatenate(labels)) == "".join(f"{own[1]['content']}<|im_end|>" for own in chats)
    with pytest.warns(UserWarning, match="has masks"):
        td.TarredDocumentDataset(None, packed.metadata)
    with pytest.raises(td.ConfigError, match="NeMo's layout has no masks"):
        pack(records, tmp_path / "nemo", tokenizer=tokenizer, nemo_layout=True)

    bad = [{"role": "user", "content": None}, {"role": "assistant", "content": "What?"}]
    (tmp_path / "a.jsonl").write_bytes(jsonl([*chats[:27], bad, bad], "messages"))
    with pytest.raises(td.ManifestError, match=r"(?s)2 line\(s\).*a.jsonl, record 28: .*a.jsonl, record 29: "):
        pack(tmp_path / "a.jsonl", tmp_path / "mended", tokenizer=tokenizer, shard_tokens=500)
    (tmp_path / "a.jsonl").write_bytes(jsonl(chats, "messages"))
    for out in ("mended", "fresh"):
        pack(tmp_path / "a.jsonl", tmp_path / out, tokenizer=tokenizer, shard_tokens=500)
    assert contents(tmp_path / "mended") == contents(tmp_path / "fresh")


MARKED = [
    {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, -100, 7, -100]},
    {"input_ids": [8, 9], "attention_mask": [1, 1], "labels": [8, 9]},
]


@pytest.mark.parametrize("source", ["records", "jsonl", "parquet"])
def test_ready_ids_lose_their_padding_and_keep_their_labels(tmp_path, source):
    path = tmp_path / f"a.{source}"
    if source == "parquet":
        pq.write_table(pa.Table.from_pylist(MARKED), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in MARKED))
    td.pack_text(MARKED if source == "records" else path, tmp_path / "out", progress=False)
    row = td.TokenDataset(tmp_path / "out", 5)[0]
    assert row["input_ids"].tolist() == [5, 6, 7, 8, 9]
    assert row["labels"].tolist() == [-100, -100, 7, 8, 9]


def test_labels_that_are_not_the_tokens_are_refused_with_their_record(tmp_path):
    with pytest.raises(td.ManifestError, match=r"^Record 2 has 'labels' that are neither its tokens nor -100"):
        td.pack_text([*MARKED, {"input_ids": [1, 2, 3], "labels": [-100, 9, 9]}], tmp_path / "out", progress=False)


def test_a_pack_is_not_trained_on_until_it_is_finished(tmp_path):
    records = [{"input_ids": [n + 1] * 100} for n in range(60)]
    td.pack_text(records, tmp_path / "out", shard_tokens=1000, part="0/2", progress=False)
    with pytest.raises(td.ShardError, match="is not finished"):
        td.TokenDataset(tmp_path / "out", 100)
    td.pack_text(records, tmp_path / "out", shard_tokens=1000, part="1/2", progress=False)
    assert len(td.TokenDataset(tmp_path / "out", 100)) == 60
    (tmp_path / "out/metadata.json").unlink()
    assert len(td.TokenDataset(tmp_path / "out", 100)) == 60  # Its counts of rows are not taken for tokens.
