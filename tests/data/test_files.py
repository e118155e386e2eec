import csv
import datetime
import gzip
import io
import json

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import read, write_jsonl
from trainer.data.json_rows import json_rows
from trainer.data.tables import parse_number, read_table
from trainer.errors import InputError

EXPECTED = [("Café, 1+1?", "2", "two", 1e-5), ('Say "3"; now', "3", "drei", 0.5)]
CSV = 'prompt,answer,response,score\n"Café, 1+1?",2,two,1e-5\n"Say ""3""; now",3,drei,0.5\n'
SEMICOLONS = 'prompt;answer;response;score\nCafé, 1+1?;2;two;1,0E-05\n"Say ""3""; now";3;drei;0,5\n'
TABS = 'prompt\tanswer\tresponse\tscore\nCafé, 1+1?\t2\ttwo\t1e-5\nSay "3"; now\t3\tdrei\t.5\n'
ROWS = [dict(zip(("prompt", "answer", "response", "score"), row, strict=True)) for row in EXPECTED]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "cr.csv": CSV.replace("\n", "\r").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.encode("cp1252"),
    "accents-apart.csv": CSV.replace("é", "e\u0301").encode(),
    "spaces.csv": CSV.replace('"Café, 1+1?",2,', '" Café, 1+1? ", 2 ,').encode(),
    "semicolons.csv": SEMICOLONS.encode(),
    "hint.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs.csv": TABS.encode(),
    "unicode-text.txt": TABS.encode("utf-16"),
    "CASE.CSV": CSV.replace("prompt,answer", " Prompt ,Ground Truth").encode(),
    "blank-rows.csv": CSV.replace("\n", "\n\n,,,\n").encode(),
    "title.csv": f"Questions, with answers,,,\n\n{CSV}".encode(),
    "spare-columns.csv": CSV.replace("\n", ",,\n").encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "unpacked.csv.gz": CSV.encode(),
    "packed.csv": gzip.compress(CSV.encode()),
    "lines.jsonl": JSONL.encode(),
    "lines-bom-crlf.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "lines.jsonl.gz": gzip.compress(JSONL.encode("utf-16")),
    "lines.json": JSONL.encode(),
    "lines.txt": JSONL.encode(),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2).encode(),
    "table.parquet": pandas.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_saved_another_way_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    found = read(tmp_path / name).train
    assert [
        (e.plain, e.ground_truth, e.stored[0].text, e.stored[0].score) for e in found
    ] == EXPECTED


@pytest.mark.parametrize(
    ("prompt", "encoding", "named"),
    [
        ("Сколько будет 2+2?", "cp1251", "Windows-1251"),
        ("5 € or 3 × 4 at 20°C?", "cp1252", "Windows-1252"),
        ("二加二等于多少？", "gbk", "GB18030"),
        ("Café?", "utf-16", "UTF-16"),
        ("Café?", "utf-8-sig", None),
        ("A long and plain text. " * 99 + "\x1b[36m(Task pid=1)\x1b[0m", "ascii", None),
    ],
)
def test_an_encoding_that_is_not_utf8_is_named(tmp_path, prompt, encoding, named):
    (tmp_path / "rows.csv").write_bytes(f"prompt,answer\n{prompt},4\n".encode(encoding))
    found = read(tmp_path / "rows.csv")
    assert found.train[0].plain == prompt
    assert [f" as {named}." in notice for notice in found.notices] == [True] * bool(named)


@given(st.text("aé€Ж二😀", min_size=1), st.integers(0, 29), st.integers(0x80, 0xFF), st.booleans())
def test_one_damaged_byte_is_named_by_its_line(tmp_path_factory, text, row, byte, marked):
    lines = [f"Où est {text} {n}?\n".encode() for n in range(30)]
    lines[row] = b"caf" + bytes([byte]) + b"?\n"
    path = tmp_path_factory.mktemp("damaged") / "rows.txt"
    path.write_bytes(b"\xef\xbb\xbf" * marked + b"".join(lines))
    with pytest.raises(InputError, match=rf"rows.txt:{row + 1}: not utf-8"):
        read(path)


BROKEN = {
    "comma.csv": (b"prompt,answer\na,1\nb, c,2\n", r"comma.csv:3: 3 cells.*put quotes"),
    "short.csv": (b"prompt,answer\na,1\nb\n", r"short.csv:3: 1 cells"),
    "after-two-lines.csv": (b'prompt,answer\n"a\nb",1\n,2\n', r"lines.csv:4: the prompt is empty"),
    "quote.csv": (b'prompt,answer\na,1\n"b,2\nc,3\n', r"quote.csv:3: broken quoting"),
    "twice.csv": (b"prompt,Prompt\na,b\n", "two columns are called `prompt`"),
    "unnamed.csv": (b"foo,bar\na,b\n", "`foo`, `bar`.*data.prompt_column"),
    "thousands.csv": (b"prompt;response;score\na;b;1,234\n", r"csv:2: the score '1,234'"),
    "header-only.csv": (b"prompt,answer\n", "holds no prompts"),
    "empty.csv": (b"", "empty"),
    "torn.jsonl": (
        b'{"prompt": "a"}\n\n{"prompt": "b\n{"prompt": "c"}\n',
        r"jsonl:3: not valid.*1 of 3",
    ),
    "null.jsonl": (b'{"prompt": "a"}\n{"prompt": null}\n', r"jsonl:2: the prompt is empty"),
    "nan.jsonl": (
        b'{"prompt": "a", "response": "b", "score": "nan"}\n',
        "jsonl:1: the score is nan",
    ),
    "role.jsonl": (b'{"prompt": [{"content": "a"}]}\n', "jsonl:1: each message needs"),
    "indented.json": (b'[\n {"prompt": "a"},\n {"prompt": b}\n]', "json:3: not valid JSON"),
    "cut.json": (b'[\n {"prompt": "a"},\n', "cut short"),
    "damaged.jsonl": (JSONL.encode() * 500 + b'{"prompt": "\xff"}\n', "jsonl:1001: not utf-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "damaged or cut short"),
    "text.parquet": (b"prompt\na\n", "not a readable Parquet"),
    "paper.csv": (b"%PDF-1.4", "not text, but application/pdf"),
    "book.xlsx": (b"PK\x03\x04", "not a readable Excel workbook"),
    "pictures.jsonl": (b'{"prompt": "<image>?", "images": ["a.png"]}', "`images`.*`command:`"),
    "notes.docx": (b"hello", "unknown kind of file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_bad_rows_are_counted_when_skipped(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"prompt": "a"}\nnot json\n{"prompt": ""}\n{"prompt": "b"}\n')
    found = read(path, bad_rows="skip")
    assert [one.plain for one in found.train] == ["a", "b"]
    assert "2 of 4 rows" in found.notices[0]
    assert "rows.jsonl:2" in found.notices[0]


def test_a_title_that_is_a_column_name_is_not_the_header(tmp_path):
    (tmp_path / "sheet.csv").write_text("Questions,\nprompt,topic\nWhy?,all\n")
    assert [one.plain for one in read(tmp_path / "sheet.csv").train] == ["Why?"]


def test_text_has_a_prompt_on_each_line(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes(b"One, two\r\n\r\n[three] \r\n")
    assert [(one.plain, one.origin[-2:]) for one in read(path).train] == [
        ("One, two", ":1"),
        ("[three]", ":3"),
    ]


def test_a_folder_brings_its_splits_and_a_pattern_its_files(tmp_path):
    for name in ("train-0", "train-1", "validation", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    found = read(tmp_path)
    plain = [[one.plain for one in part] for part in (found.train, found.val, found.test)]
    assert plain == [["train-0", "train-1"], ["validation"], ["test"]]
    assert list(read(tmp_path / "train-*.jsonl").train) == list(found.train)


def test_a_folder_is_read_whole_and_what_is_skipped_is_named(tmp_path):
    for name in ("train.csv", "train2.csv", "train (1).csv", "train.xlsx", "trainer.csv", "b.csv"):
        (tmp_path / name).write_text("prompt\n" + "".join(f"{name} {n}\n" for n in range(200)))
    found = read(tmp_path)
    assert len({one.plain for one in found.train}) == len(found.train) == 600
    assert "Did not read `b.csv`, `train.xlsx`, `trainer.csv`" in found.notices[1]


MARKDOWN = "Read this:\nid | question | answer\n1 | a | b\n2 | c | d\n3 | e | f"


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt,topic\nWhy?,all\nquestion,text\nHow?,all\n", ["Why?", "question", "How?"]),
        ("prompt,topic\nquestion,text\n", ["question"]),
        ("prompt\nid | question | answer\nWhy?\n", ["id | question | answer", "Why?"]),
        ("prompt,n\nid | question | answer,1\nWhy?,2\n", ["id | question | answer", "Why?"]),
        (f'prompt,n\n"{MARKDOWN}",1\n', [MARKDOWN]),
        (f'prompt\n"{MARKDOWN}"\n', [MARKDOWN]),
        ("Questions\nid | question | answer\n1 | Why? | b\n", ["Why?"]),
        ("Reference,A-1\nprompt,answer\nWhy?,b\n", ["Why?"]),
        ("Prompt,version 2\n\nquestion,answer\nWhy?,b\n", ["Why?"]),
    ],
)
def test_data_is_not_taken_for_the_header_nor_a_title(tmp_path, text, prompts):
    (tmp_path / "rows.csv").write_text(text)
    assert [one.plain for one in read(tmp_path / "rows.csv").train] == prompts


def workbook(path, sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_a_cover_a_title_and_a_total(tmp_path):
    rows = [
        ["Sums, for training"],
        [],
        [None, "Question", "Answer"],
        [None, 'Two\nlines, "quoted"', 32.0],
        [None, "When?", datetime.date(2024, 2, 1)],
        [None, "A tenth of 3?", 0.1 * 3],
        [None, "Total", 32.3],
    ]
    found = read(workbook(tmp_path / "b.xlsx", {"Cover": [["Read me"]], "Sums": rows}))
    assert [(one.plain, one.ground_truth, one.origin[-5:]) for one in found.train] == [
        ('Two\nlines, "quoted"', "32", "row 4"),
        ("When?", "2024-02-01", "row 5"),
        ("A tenth of 3?", "0.3", "row 6"),
    ]
    assert "only the sheet `Sums`" in found.notices[0]
    assert "closing `Total` row" in found.notices[1]


@pytest.mark.parametrize(
    ("last", "kept"), [("TOTAL:,,7", 1), ("sum,3+4=,7", 2), ("Total,Why?,7", 2)]
)
def test_only_a_total_is_taken_for_one(tmp_path, last, kept):
    (tmp_path / "rows.csv").write_text(f"topic,prompt,answer\na,b,7\n{last}\n")
    found = read(tmp_path / "rows.csv")
    assert (len(found.train), len(found.notices)) == (kept, 2 - kept)


@given(st.lists(st.text(max_size=30), min_size=2, max_size=9), st.booleans())
def test_json_rows_know_their_lines(texts, listed):
    rows = [{"prompt": text, "n": [1.5, None]} for text in texts]
    text = json.dumps(rows, indent=1) if listed else "\n".join(map(json.dumps, rows))
    found = list(json_rows("f", io.StringIO(text)))
    assert [row.fields for row in found] == rows
    lines = [n for n, line in enumerate(text.split("\n"), 1) if line.lstrip().startswith("{")]
    assert [row.origin for row in found] == [f"f:{n}" for n in lines]


@given(
    st.lists(st.tuples(*[st.text('ab,;\t|"\n é', min_size=1).map("x{}x".format)] * 2), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_cells_survive_any_delimiter(rows, delimiter):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(
        [("prompt", "answer"), *rows]
    )
    table = read_table(io.StringIO(stream.getvalue()), "table", ("prompt", "answer").__contains__)
    assert [tuple(cells) for _, cells in table.rows] == rows


@pytest.mark.parametrize(("cell", "number"), [("1e-5", 1e-5), ("−0,5", -0.5), (" 0,125 ", 0.125)])
def test_numbers(cell, number):
    assert parse_number(cell) == number
