import csv
import gzip
import io
import json
import runpy

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import verbatim
from common.chat.demonstrations import demonstration
from common.config import DataConfig, DataSource
from common.config.loading import load_config
from common.data.examples import read_examples
from common.data.places import resolved
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer
from tests.tiny import ROOT, assistant, user, write_rows

RECORDS = [
    {"prompt": 'Say "é", then;\nstop', "answer": "007"},
    {"prompt": "你好\u2028, 1e5", "answer": "1.10"},
    {"prompt": "NA", "answer": None},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def as_csv(delimiter=",", header=("prompt", "answer"), lead=(), **options):
    text = io.StringIO()
    rows = [header, *([*lead, *record.values()] for record in RECORDS)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def read(path, content=None, with_answers=False, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    config = DataConfig(train=path, **settings)
    return read_examples(config.train, config, with_answers)


def records(rows):
    return [{"prompt": row.prompt, **row.columns} for row in rows]


FORMS = {
    "lines.jsonl": JSONL,
    "blank.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n"),
    "case.jsonl": JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"', 1),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff"),
    "lines.json": JSONL,
    "list.json": json.dumps(RECORDS, indent=2),
    "list.jsonl": json.dumps(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({name: [record[name] for record in RECORDS] for name in RECORDS[0]}),
    "pandas.json": json.dumps({name: {n: r[name] for n, r in enumerate(RECORDS)} for name in RECORDS[0]}),
    "plain.csv": as_csv(),
    "quoted.CSV": as_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + as_csv(";"),
    "tabs.tsv": as_csv("\t"),
    "title.csv": "Prompts\nExported today, by hand,\n\n" + as_csv() + ",\n\n",
    "case.csv": as_csv(header=("PROMPT ", "Answer")),
    "index.csv": as_csv(header=("", "prompt", "answer"), lead=[0]),
    "joined.csv": as_csv().replace("NA,", "\ufeffprompt,answer\nNA,"),
    "padded.csv": as_csv(header=("prompt", "answer", "", "")).replace("NA,", "prompt,answer,\nNA,,,"),
    "fenced.csv": f"```csv\n{as_csv()}```\n",
    "fenced.jsonl": f"```\n{JSONL}```",
    "joined-titles.csv": "Export\n" + as_csv().replace("NA,", "Export\nAnswer,Prompt\n,NA"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_in_each_encoding_gives_the_same_rows(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
        for ending in ("\n", "\r\n", "\r"):
            assert records(read(tmp_path / name, FORMS[name].replace("\n", ending).encode(encoding))) == RECORDS
    assert records(read(tmp_path / f"{name}.gz", gzip.compress(FORMS[name].encode()))) == RECORDS
    assert records(read(tmp_path / name, FORMS[name].encode("gb18030"), encoding="gb18030")) == RECORDS


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (",prompt\n0,a\n1,text\n2,b", ["a", "text", "b"]),
        ("prompt\na; text\nb; c\nd; e", ["a; text", "b; c", "d; e"]),
        ('prompt,answer\n"Columns:\nid,prompt,text",1\nb,2', ["Columns:\nid,prompt,text", "b"]),
        ("answer, prompt\n1,    indented\n2,b", ["    indented", "b"]),
        ('answer, prompt\n1, "a,b"\n2, " c"', ["a,b", " c"]),
    ],
)
def test_a_row_is_not_taken_for_the_header_and_keeps_its_spaces(tmp_path, content, prompts):
    assert [row.prompt for row in read(tmp_path / "a.csv", content)] == prompts


@pytest.mark.parametrize(
    "title",
    ["Prompt", "Prompt,", "Export,prompt", "Export, prompt, version 2", "Text\n\nof today", "Type,Text\nDate,May"],
)
def test_a_title_that_could_be_the_header_needs_skip_lines(tmp_path, title):
    with pytest.raises(InputError, match=r"a\.csv:\d: .*data\.skip_lines"):
        read(tmp_path / "a.csv", f"{title}\n{as_csv()}")
    assert records(read(tmp_path / "a.csv", skip_lines=title.count("\n") + 1)) == RECORDS
    assert records(read(tmp_path / "plain.csv", as_csv(), skip_lines=title.count("\n") + 1)) == RECORDS


def test_a_tsv_file_of_one_column_keeps_its_commas(tmp_path):
    assert [row.prompt for row in read(tmp_path / "a.tsv", "prompt\na, b\nc")] == ["a, b", "c"]


def test_with_skip_lines_a_row_may_look_like_the_header(tmp_path):
    [row] = read(tmp_path / "a.csv", "prompt;answer\nprompt;1", skip_lines=0)
    assert (row.prompt, row.columns) == ("prompt", {"answer": "1"})


@pytest.mark.parametrize("row", [["Answer", "Prompt"], ["answer", "prompt"], ["Prompt", "Answer"]])
def test_a_row_with_the_headers_names_is_refused_until_skip_lines_says_that_it_is_a_row(tmp_path, row):
    with pytest.raises(InputError, match=r"a\.csv:2: .*header's names.*data\.skip_lines: 0"):
        read(tmp_path / "a.csv", f"prompt,answer\n{','.join(row)}\nOpposite of hot?,cold")
    rows = read(tmp_path / "a.csv", skip_lines=0)
    assert [[own.prompt, own.columns["answer"]] for own in rows] == [row, ["Opposite of hot?", "cold"]]


@pytest.mark.parametrize("last", ["Total,17,", "TOTAL:,,", 'Grand total,"1,200.50",3', ",Total,17\n,,\n"])
def test_a_sheets_total_does_not_train(tmp_path, last):
    with pytest.raises(InputError, match=r"a\.csv:3: .*total"):
        read(tmp_path / "a.csv", f"prompt,answer,level\na,17,3\n{last}")


@pytest.mark.parametrize("rows", ["Total,17\na,1", "a,1\nTotal 3 and 4,7", "a,1\ntotal,gesamt", "a,1\n12,total"])
def test_a_row_may_say_total(tmp_path, rows):
    found = read(tmp_path / "a.csv", f"prompt,answer\n{rows}")
    assert "\n".join(f"{row.prompt},{row.columns['answer']}" for row in found) == rows


@pytest.mark.parametrize(
    ("names", "is_refused"),
    [
        ("math unit-testing", False),
        ("math web-dev", False),
        ("latest contest values devices", False),
        ("a_train b_train more", False),
        ("a_test b_test", False),
        ("train test", True),
        ("x_train x_test", True),
        ("x.train-0-of-2 x.dev-0-of-1", True),
        ("gsm8k_train human_eval_train", False),
        ("train_math train_unit-testing", False),
        ("math unit_test_generation IFEval-like", False),
        ("train web-dev", False),
        ("math test_math", True),
        ("math gsm8k_test", True),
        ("mathTrain mathTest", True),
        ("trainset testset", True),
        ("math math-dev", True),
        ("math dev-0", True),
        ("math math_holdout", True),
        ("x_train/a x_val/a", True),
        ("eval_sets/train eval_sets/test eval", True),
    ],
)
def test_a_folder_is_refused_if_its_names_suggest_several_splits(tmp_path, names, is_refused):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name}])

    def prompts(*files):
        source = resolved(DataSource(files=list(files)), tmp_path.joinpath, "train")
        return sorted(row.prompt for row in read_examples(source, DataConfig(train=source)))

    assert prompts(*(f"{name}.jsonl" for name in names.split())) == sorted(names.split())
    for whole in (".", "**/*.jsonl"):
        if is_refused:
            with pytest.raises(ValueError, match=r"several splits.*List the files"):
                prompts(whole)
        else:
            assert prompts(whole) == sorted(names.split())


def test_names_that_differ_in_case_are_one_column_unless_a_row_has_both(tmp_path):
    written = [{"prompt": "a", "Level": 1, "x": 1, "X": 2}, {"prompt": "b", "level": 2, "image": "python:3.12"}]
    assert records(read(write_rows(tmp_path / "a.jsonl", written))) == [
        {"prompt": "a", "level": 1, "x": 1, "X": 2, "image": None},
        {"prompt": "b", "level": 2, "x": None, "X": None, "image": "python:3.12"},
    ]


def test_rows_keep_their_own_nested_fields(tmp_path):
    written = [
        {"prompt": "a", "info": {"x": 1}},
        {"prompt": "b", "info": {"y": [2.0, "007"]}},
        {"prompt": "c", "info": 7},
    ]
    assert records(read(write_rows(tmp_path / "a.jsonl", written))) == written


def test_verls_parquet(tmp_path):
    messages = [user("a") | {"name": "x"}, user("b")]
    written = [{"prompt": own, "reward_model": {"ground_truth": "007"}} for own in (messages, messages[1:])]
    pq.write_table(pa.Table.from_pylist(written), tmp_path / "a.parquet")
    rows = read(tmp_path / "a.parquet", columns={"answer": "reward_model.ground_truth"})
    assert records(rows) == [record | {"answer": "007"} for record in written]
    with pytest.raises(InputError, match=r"no row has 'reward_model\.truth'.*ground_truth"):
        read(tmp_path / "a.parquet", columns={"answer": "reward_model.truth"})
    [row] = read(tmp_path / "a.csv", "prompt,info\na,{'id': '007'}", columns={"answer": "info.id"})
    assert row.columns["answer"] == "007"


def test_sharegpts_system_message(tmp_path):
    record = {"system": "s", "conversations": [{"from": "human", "value": "q"}]}
    [row] = read(write_rows(tmp_path / "a.jsonl", [record]), system="the config's")
    assert row.prompt == [{"role": "system", "content": "s"}, user("q")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("q")], "completion": [assistant("a")]},
        {"prompt": json.dumps([user("q")]), "completion": str([assistant("a")])},
        {"prompt": [user([{"type": "text", "text": "q", "image": None}])], "completion": "a"},
        {"messages": [user("q"), assistant("a")]},
        {"Messages": [user("q") | {"role": "User"}, assistant("a") | {"role": "ASSISTANT "}]},
        {"messages": [user("q") | {"role": "Human"}, assistant("a") | {"role": "model"}]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "GPT", "value": "a"}]},
    ],
)
def test_trls_shapes(tmp_path, record):
    [sampled], [written] = (read(write_rows(tmp_path / "a.jsonl", [record]), None, flag) for flag in (False, True))
    assert sampled.prompt == written.prompt == [user("q")]
    assert written.completion == [assistant("a")]


def test_plain_text_trains_on_all_but_its_first_token(tmp_path, frozen):
    tokenizer = Tokenizer(frozen)
    [row] = demonstration(tokenizer, read(tmp_path / "a.csv", "text\nhello you", True)[0]).sequences
    assert row.token_ids.tolist() == tokenizer.encode("hello you<|im_end|>")
    assert row.loss_mask.tolist() == [0] + [1] * (len(row.token_ids) - 1)


def test_columns_are_mapped_and_strings_become_chats(tmp_path):
    columns = {"prompt": "Question", "solution": "answer"}
    [row] = read(tmp_path / "a.csv", "Question, Answer\nq, a", columns=columns, system="s")
    assert row.prompt == [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}]
    assert row.columns == {"question": "q", "answer": "a", "solution": "a"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": }', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '\n\n{"prompt": "a"}\n{"x": 1}', "a.jsonl:4: the prompt is missing"),
        ("a.jsonl", '{"question": "a"}', "the data has 'question'.*data.columns"),
        ("a.jsonl", '{"prompt": [{"from": "human"}]}', "a.jsonl:1: message 1"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}', "not text"),
        ("a.jsonl", '{"prompt": "a", "audios": ["a.wav"]}', "a.jsonl:1: .*never see this row's 'audios'"),
        ("a.csv", "prompt, with notes\nprompt,answer\na,1", "a.csv:2: .*both look like the header"),
        ("a.jsonl", '{"prompt": 7}', "a string or a list"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "a.jsonl:1: the key 'prompt' is there twice"),
        ("a.jsonl", '{"prompt": "a", "chat_template_kwargs": {"x": 1}}', "model.template_options"),
        ("a.jsonl", '"a"\n"b"', "one JSON object"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "é"}'.encode("latin-1"), "a.jsonl:2: .*not UTF-8.*data.encoding"),
        ("a.jsonl", "\n", "no rows"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"},', "a.json:2: .*cut short"),
        ("a.jsonl.gz", "text", "cannot read the data"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.xlsx", "", "save the sheet as CSV"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc, d,2', "a.csv:4: this row has 3 cell"),
        ("a.csv", "prompt,answer\na,1\nTotal: 1 row", "a.csv:3: this row has 1 cell"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2', "a.csv:2: a quote"),
        ("a.csv", "Hello\nprompt\na\nHello\nb", "a.csv:4: this line repeats the title"),
        ("a.csv", "Hello\nprompt\na\nHello", "a.csv:4: this line repeats the title"),
        ("a.jsonl", '{"prompt": {"role": "user", "content": "a"}}', "a.jsonl:1: .*a string or a list"),
        ("a.csv", "prompt,Prompt\na,b", "a.csv:1: the header has 'prompt' twice"),
        ("a.csv", "q;a\n1;2", "the data has 'q', 'a'"),
        pytest.param("a.jsonl", '{"prompt": "' + "a" * 2**24 + '"}', "a.jsonl:1: .*limit of 16 MiB", id="large"),
        pytest.param("a.csv", "prompt\n" + "a" * (2**24 + 1), "a.csv:2: .*limit of 16 MiB", id="large-cell"),
        pytest.param("a.jsonl", '{"prompt": "a", "b": ' + "[" * 64 + "]" * 64 + "}", "than 64 deep", id="deep"),
        pytest.param("a.jsonl", '{"prompt": "a", "b": ' + "[" * 10**5, "than 64 deep", id="deeper"),
        pytest.param("a.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(1001)), "1000 columns", id="wide"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


def test_folders_globs_and_lists(project):
    import datasets

    (folder := project.parent / "data [1]" / "parts").mkdir(parents=True)
    project = project.rename(folder.parent / project.name)
    (folder / "train-1.csv").write_text("prompt\nb")
    write_rows(folder / "train-0.jsonl", [{"prompt": "a"}])
    (folder / "._train-0.jsonl").write_bytes(b"\0")
    datasets.Dataset.from_dict({"prompt": ["c"]}).save_to_disk(folder / "train-2")

    def prompts(source):
        config = load_config(project, [f"data.train={source}", "data.eval=null", "rewards=[f1]"])
        return "".join(row.prompt[0]["content"] for row in read_examples(config.data.train, config.data))

    assert [prompts(source) for source in ("parts", "parts/train-*", "[parts/train-2, parts/*.csv]")] == [
        "abc",
        "ab",
        "cb",
    ]
    (folder / "more_rows.csv").write_text("prompt\ne")
    assert prompts("parts") == "eabc"
    (folder / "test.csv").write_text("prompt\nd")
    (folder / "train-2" / "more.jsonl.zst").write_bytes(b"")
    for source, message in {
        "parts": "several splits",
        "parts/*.csv": "several splits",
        "parts/train-2": "more.jsonl.zst: .*unpack it",
        "parts/*.tsv": "no data file",
        "parts/trian": "no file",
    }.items():
        with pytest.raises(InputError, match=message):
            prompts(source)


def test_init_writes_the_quick_starts_task_and_overwrites_nothing(tmp_path, model_folder):
    config = load_config(verbatim.init(tmp_path / "new", str(model_folder())))
    assert config.model.name == str(model_folder())
    for name in ("train.jsonl", "eval.jsonl"):
        assert (tmp_path / "new" / name).read_bytes() == (ROOT / "configs/quickstart" / name).read_bytes()
    reward = runpy.run_path(tmp_path / "new/rewards.py")[config.rewards[0].name]
    assert reward([" Lima.", "in old Lima", [assistant("Oslo")]], ["Lima"] * 3) == [1, 0.5, 0]
    (tmp_path / "rewards.py").write_text("mine")
    with pytest.raises(InputError, match=r"already has rewards\.py"):
        verbatim.init(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "rewards.py"]
