"""What holds for the readers of data and of configs, whatever a file has in it."""

import csv
import gzip
import io
import json
import random
import sys
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from common.config import yaml_file
from common.errors import InputError
from tests.common.test_data import FORMS, RECORDS, read, records

PIECES = [*"{}[]\"'\\,;|:# \t\n", "é", "你", "\u2028", "\x85", "\U0001f30a", "007", "null", "prompt", "Total", "```"]
ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-32"
LONG = 400_000


def text(rng):
    return "x" + "".join(rng.choices(PIECES, k=rng.randrange(6)))


def value(rng, depth=3):
    kinds = [text(rng), rng.randint(-(10**30), 10**30), rng.random(), None, True]
    if depth:
        kinds += [[value(rng, depth - 1)], {text(rng): value(rng, depth - 1)}]
    return rng.choice(kinds)


def saved(rng, content):
    return content.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(ENCODINGS))


def damaged(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        new = rng.choice([rng.randbytes(1), rng.choice(PIECES).encode(), content[other : other + 20], b""])
        content[at : at + rng.choice([0, 1, len(new), 20])] = new
    return bytes(content)


def test_json_gives_back_what_was_written(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        rows = [{"prompt": text(rng), "answer": value(rng), "info": value(rng)} for _ in range(rng.randint(1, 5))]
        options = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1, "\t"])}
        forms = ["\n".join(json.dumps(row, **options) for row in rows)]
        forms += [json.dumps(whole, **options) for whole in (rows, {"data": rows})]
        assert records(read(tmp_path / "a.json", saved(rng, rng.choice(forms)))) == rows


def test_csv_gives_back_what_was_written_or_names_the_setting_that_does(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        names = ["prompt", *rng.sample(["answer", "level", "source"], rng.randrange(4))]
        rng.shuffle(names)
        rows = [{name: text(rng) for name in names} for _ in range(rng.randint(1, 5))]
        delimiter = rng.choice(",;|\t") if len(names) > 1 else rng.choice(",\t")
        quoting, file = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
        writer = csv.DictWriter(file, names, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
        try:
            found = read(path, saved(rng, file.getvalue()))
        except InputError as error:
            assert "data.skip_lines" in str(error)
            found = read(path, skip_lines=0)
        assert records(found) == rows


def test_a_damaged_file_is_read_or_refused(tmp_path):
    rng, table = random.Random(0), pa.Table.from_pylist(RECORDS)
    pq.write_table(table, tmp_path / "a.parquet")
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    forms = {name: content.encode() for name, content in FORMS.items()}
    forms |= {name: (tmp_path / name).read_bytes() for name in ("a.parquet", "a.arrow")}
    forms |= {"a.csv.gz": gzip.compress(forms["plain.csv"], mtime=0), "wide.csv": FORMS["title.csv"].encode("utf-16")}
    outcomes = set()
    for name, content in forms.items():
        for _ in range(60):
            try:
                outcomes.add(all(row.prompt for row in read(tmp_path / name, damaged(rng, content))))
            except InputError as error:
                assert name in str(error)
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_an_arrow_file_with_a_damaged_name_or_offset_is_refused(tmp_path):
    table = pa.table({"prompt": ["x" * 77]})
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    for old, new in [(b"prompt", b"pr\xffmpt"), (b"\0\0\0\0M\0\0\0x", b"\0\0\0\x7fM\0\0\0x")]:
        with pytest.raises(InputError, match="not a readable Arrow file"):
            read(tmp_path / "a.arrow", sink.getvalue().replace(old, new))


@pytest.mark.parametrize("form", ['{"prompt": "a", "b": %s}', '{"data": [{"prompt": "a", "b": %s}]}'])
def test_nesting_near_pythons_own_limit_is_refused(tmp_path, form):
    for depth in range(sys.getrecursionlimit() - 100, sys.getrecursionlimit()):
        with pytest.raises(InputError, match="than 64 deep"):
            read(tmp_path / "a.json", form % ("[" * depth + "]" * depth))


@pytest.mark.timeout(60)  # each of these files would take minutes in quadratic time
@pytest.mark.parametrize(
    ("name", "content", "outcome"),
    [
        ("a.jsonl", lambda: " \n" * LONG + '{"prompt": "a"}' + "\n" * LONG, 1),
        ("a.jsonl", lambda: ('{"prompt": "a"}' + "\n" * 300) * 40_000, 40_000),
        ("a.json", lambda: "[" + '{"prompt": "a"},' * 20_000 + "," * LONG + "]", 20_000),
        ("a.json", lambda: "{" + "".join(f'"{n}": 1,' for n in range(100_000)) + '"99999": 1}', "twice"),
        ("a.json", lambda: '{"prompt": "a", "b": ' + "9" * LONG + "}", "a.json:1: .*digits"),
        ("a.json", lambda: "```" + "``` " * LONG + "x", "not valid JSON"),
        ("a.csv", lambda: "prompt," + ",".join(map(str, range(100_000))) + ",99999", "twice"),
        ("a.csv", lambda: "prompt" + "," * LONG + "\n" + "a\n" * 20_000, 20_000),
        ("a.csv", lambda: "\n" * (LONG // 2) + "prompt\na", 1),
        ("a.csv", lambda: 'prompt\n"' + '""\n' * LONG, "a.csv:2: a quote"),
    ],
    ids=["space", "lines", "commas", "keys", "digits", "fences", "names", "padding", "blank", "quotes"],
)
def test_time_is_linear_in_the_file(tmp_path, name, content, outcome):
    if isinstance(outcome, int):
        assert len(read(tmp_path / name, content())) == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            read(tmp_path / name, content())


def test_a_no_break_space_in_a_config_is_named():
    with pytest.raises(InputError, match=r"3: not valid YAML.*no-break spaces"):
        yaml_file.parse("model:\n  name:\xa0a\n  lora: {}".encode(), (), str)


def test_a_config_gives_back_what_was_written_and_a_damaged_one_is_read_or_refused():
    rng = random.Random(0)
    for _ in range(200):
        config = {"model": value(rng), "data": {text(rng): value(rng)}}
        content = yaml.safe_dump(config, default_flow_style=rng.random() < 0.5)
        assert yaml_file.parse(saved(rng, content), (), str)[0] == config
        with suppress(InputError):
            yaml_file.parse(damaged(rng, content.encode()), (), str)
