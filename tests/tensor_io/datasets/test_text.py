"""CSV, TSV, JSON arrays and plain text."""

import csv
import gzip
import io
import json
import warnings

import pyarrow.csv
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import DamagedRecordError, FormatError, open_dataset

TABLE = 'text,n,score,ok\n"a, ""b""\nc",1,0.5,true\né,-2,,False\n5" disk,,1e3,TRUE\n'
ROWS = pyarrow.csv.read_csv(io.BytesIO(TABLE.encode())).to_pylist()


def saved_as(separator=",", end="\n", **options):
    rows, text = csv.reader(io.StringIO(TABLE)), io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE[:-1],
        "\ufeff" + saved_as(end="\r\n"),
        saved_as(end="\r", quoting=csv.QUOTE_ALL),
        saved_as(";"),
        saved_as("\t"),
        saved_as("|"),
        "sep=;\r\n" + saved_as(";"),
        "\n,,,\n" + saved_as(end="\n\n,,,\n \n"),
        saved_as(end=",,\n"),
        '"text", "n", score, ok\n"a, ""b""\nc", 1, 0.5, true\né, -2, , False\n5" disk, , 1e3, TRUE',
        TABLE.replace("text,n,", "text, n ,").replace(",-2,", ", -2,"),
    ],
    ids=range(12),
)
def test_a_csv_gives_pyarrows_values_however_it_was_saved(read, text):
    assert repr(read("a.CSV", text.encode())) == repr(ROWS)


def test_a_tsv_may_be_compressed_and_may_leave_quotes_unescaped(read):
    content = gzip.compress(b'a\tb\n"Yes", she said\t1,5\n"open\t2\n')
    assert read("a.tsv.gz", content) == [
        {"a": '"Yes", she said', "b": "1,5"},
        {"a": '"open', "b": "2"},
    ]


def test_spaces_are_part_of_the_separator_only_if_the_header_has_them(read):
    assert read("a.csv", b'a, b\nx, "y, z"\nx,  y\n') == [
        {"a": "x", "b": "y, z"},
        {"a": "x", "b": " y"},
    ]
    assert read("b.csv", b"a,b\nx, y\n") == [{"a": "x", "b": " y"}]


def test_a_tsv_has_another_separator_only_if_its_header_has_no_tab(read):
    assert read("a.tsv", b"a;b\nx;y\n") == [{"a": "x", "b": "y"}]
    assert read("b.tsv", b"a,b,c\td\nx,y,z\tw\n") == [{"a,b,c": "x,y,z", "d": "w"}]
    assert read("c.tsv", b"text\nx, y\n") == [{"text": "x, y"}]


def test_a_header_that_looks_like_data_is_a_warning(read):
    with pytest.warns(UserWarning, match=r"a\.tsv is taken as its header"):
        read("a.tsv", b"0\tfirst passage\n1\tsecond passage\n")
    with warnings.catch_warnings(action="error"):
        assert read("b.csv", b"0,1\n5,6\n") == [{"0": 5, "1": 6}]


def test_texts_that_are_all_named_for_splits_are_read_by_line(tmp_path):
    for split in ("train", "valid"):
        (tmp_path / f"wiki.{split}.txt").write_text(f"a {split}\nb\n")
    assert [it["text"] for it in open_dataset(tmp_path, split="train")] == ["a train", "b"]
    with pytest.warns(UserWarning, match="splits train, validation"):
        assert len(open_dataset(tmp_path)) == 4
    (tmp_path / "letter.txt").write_text("a")
    assert open_dataset(tmp_path).format == "files"


def test_shards_agree_on_types_and_no_value_is_altered_to_fit(tmp_path):
    (tmp_path / "a.csv").write_text("text,zip,n\n" + "word,01234,1\n" * 9)
    (tmp_path / "b.csv").write_text("n,zip,text\n1.5,99999,7\nmany,1,8\n")
    (tmp_path / "c.csv").write_text("n,zip,text\n")
    (tmp_path / "d.csv").write_text("")
    assert list(open_dataset(tmp_path))[8:] == [
        {"text": "word", "zip": "01234", "n": 1},
        {"text": "7", "zip": "99999", "n": 1.5},
        {"text": "8", "zip": "1", "n": "many"},
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode("utf-16"), "UTF-8"),
        (TABLE.encode("cp1252"), "UTF-8"),
        (b"Report for May\n" + TABLE.encode(), "make that row the header"),
        (b"Report for May,,,\n" + TABLE.encode(), "make that row the header"),
        (b"a,b\n1\n", "has 1 fields"),
        (b"a,a\n1,2\n", "same name"),
        (b'a,b\n1,"open\n2,3\n', "never closed"),
        (b"a,b\n1,2\n" + b"3,4\n" * 20_000 + b"a,b\n", "repeats the header"),
    ],
    ids=range(8),
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(FormatError, match=f"a.csv.*{cause}"):
        read("a.csv", content)


FIELDS = st.text(st.sampled_from('x",;\t\r\n é'), max_size=6)


@settings(max_examples=100)
@given(st.lists(st.tuples(FIELDS.map("x".__add__), FIELDS)), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(new_folder, rows, separator):
    path = new_folder("table") / "a.csv"
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("a", "b"), *rows])
    assert list(open_dataset(path)) == [{"a": a, "b": b} for a, b in rows]


VALUES = st.recursive(
    st.text(st.sampled_from('{}[]",\\é\n')) | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({"v": VALUES}), max_size=5), st.sampled_from([None, 0, 2]))
def test_a_json_array_gives_its_objects(new_folder, records, indent):
    path = new_folder("array") / "a.json"
    path.write_text(json.dumps(records, indent=indent, ensure_ascii=False), "utf-8-sig")
    assert list(open_dataset(path)) == records


@pytest.mark.parametrize("options", [{}, {"format": "json"}, {"format": "jsonl"}])
@pytest.mark.parametrize("text", ['[{"a":1},{"a":2}]', '{"a":1}\n{"a":2}', '{\n"a":1}\n{\n"a":2}'])
def test_either_name_reads_either_kind_of_json(read, text, options):
    assert read("a.json", text.encode(), **options) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[{"a": 1}, {"a"', "cut short"),
        (b'[{"a": 1}', "cut short"),
        (b'[{"a": 1}, 2]', "not a JSON object"),
        (b'["a", "b"]', "not a JSON object"),
        (b'[{"a": 1}, {a: 2}]', "not one JSON object"),
        (b"[" + b'{"a":' * 70 + b"1" + b"}" * 70 + b"]", "over 64 deep"),
        ('[{"a": 1}]'.encode("utf-16"), "UTF-8"),
    ],
    ids=range(7),
)
def test_json_that_is_not_an_array_of_objects_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(FormatError, match=f"a.json.*{cause}"):
        read("a.json", content)


@pytest.mark.parametrize("text", ["a\n é \n", "\ufeffa\r\n é \r\n", "\ufeff\n\na\n \t\r\n é "])
def test_text_has_a_sample_for_each_line_that_is_not_blank(read, text):
    assert read("a.txt", text.encode()) == [{"text": "a"}, {"text": " é "}]


@pytest.mark.parametrize("content", ["é\n".encode("cp1252"), "ab\n".encode("utf-16"), b"a\rb\r"])
def test_other_encodings_and_line_ends_of_text_are_refused(read, content):
    with pytest.raises(DamagedRecordError, match="save the file"):
        read("a.txt", content)


@pytest.mark.parametrize(("name", "content"), [("a.txt", b"one\ntwo\n"), ("a.json", b'{"a": 1}\n')])
def test_a_folder_of_documents_has_a_sample_for_each_unless_they_are_named_as_shards(
    tmp_path, name, content
):
    for stem in ("first", "second", "shards/part-00000", "shards/part-00001"):
        (path := tmp_path / f"{stem}{name}").parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    assert [it["data"] for it in open_dataset(tmp_path / f"*{name}")] == [content] * 2
    assert "data" not in open_dataset(tmp_path / "shards")[1]


def test_large_texts_are_not_taken_as_one_sample_each_silently(tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("line\n" * 300_000)
    with pytest.warns(UserWarning, match="may hold many records"):
        assert len(open_dataset(tmp_path)) == 2
    assert len(open_dataset(tmp_path, format="text")) == 600_000
