import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.config import DataConfig
from common.data import read_rows
from common.errors import InputError


def read(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content)
    return read_rows(path, DataConfig(train=path, **settings))


def test_jsonl_and_parquet_give_the_same_rows(tmp_path):
    messages = [{"role": "user", "content": "a\u2028b", "name": "x"}, {"role": "user", "content": "b"}]
    records = [{"prompt": messages, "answer": "007"}, {"prompt": messages[1:]}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for rows in (read(tmp_path / "a.parquet"), read(tmp_path / "a.jsonl", text.encode())):
        assert [(row.prompt, row.columns) for row in rows] == [
            (messages, {"answer": "007"}),
            (messages[1:], {"answer": None}),
        ]


def test_columns_are_mapped_and_strings_become_chats(tmp_path):
    columns = {"prompt": "question", "solution": "answer"}
    [row] = read(tmp_path / "a.jsonl", b'{"question": "q", "answer": "a"}', columns=columns, system="s")
    assert row.prompt == [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    assert row.columns == {"question": "q", "answer": "a", "solution": "a"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": }', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"x": 1}', "a.jsonl:2: the prompt is missing"),
        ("a.jsonl", b'{"question": "a"}', "the file has 'question'.*data.columns"),
        ("a.jsonl", b'{"prompt": [{"from": "human"}]}', "a.jsonl:1: message 1"),
        ("a.jsonl", b'{"prompt": 7}', "a string or a list"),
        ("a.jsonl", b'[{"prompt": "a"}]', "one JSON object"),
        ("a.jsonl", '{"prompt": "é"}'.encode("latin-1"), "not UTF-8"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.csv", b"prompt\na", "must be a .jsonl or a .parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)
