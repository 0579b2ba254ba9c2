"""The three ways to lose tags, each made with plain transformers and PEFT, and what the audit says of them."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import verbatim
from tests.common.test_config import command
from tests.elsewhere import ANSWER, ROWS, TAGS, greedy, train_adapter
from tests.tiny import FORGETFUL, make_model, make_tokenizer, start_stage, write_rows, written_groups
from verbatim.commands.audit.code import scan, scan_source
from verbatim.commands.audit.report import show

BOTH_ROWS = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def base(model_folder):
    return model_folder("nemotron", spare=0)


@pytest.fixture(scope="module")
def healthy(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    return folder, *train_adapter(base, folder, rows=BOTH_ROWS)


def faults(result):
    """The messages and remedies, by kind."""
    assert (result.verdict == "fail") == any(finding.fails for finding in result.findings)
    found = {}
    for finding in filter(lambda finding: finding.fails, result.findings):
        found[finding.kind] = f"{found.get(finding.kind, '')}{finding.message} {finding.remedy} "
    return found


def test_a_healthy_adapter_passes_but_only_with_data(healthy, data, tmp_path):
    folder, model, tokenizer = healthy
    assert tokenizer.decode(greedy(model, tokenizer), skip_special_tokens=True) == ANSWER
    verbatim.merge(folder, tmp_path)
    for audited in (folder, tmp_path):
        assert verbatim.audit(audited).verdict == "unknown"
        result = verbatim.audit(audited, data=data, against=folder)
        assert (result.verdict, result.tied, result.spare_rows, list(result.stop_ids)) == ("pass", False, 0, [266, 267])
        assert {t.text: t.id for t in result.tokens if t.is_tag} == dict(zip(TAGS, range(270, 274), strict=True))
        assert all(token.probability > 0.9 for token in result.tokens if token.is_tag)


def test_special_tags_are_erased_by_decoding(base, data, tmp_path, capsys):
    model, tokenizer = train_adapter(base, tmp_path, special=True, rows=BOTH_ROWS)
    assert tokenizer.decode(greedy(model, tokenizer), skip_special_tokens=True) == "abc[1]"
    (tmp_path / "reward.py").write_text("\ntext = tokenizer.decode(ids, skip_special_tokens=True)\n")
    found = faults(result := verbatim.audit(tmp_path, data=data, code=tmp_path))
    assert found.keys() == {"special_tags", "code"}
    assert "<idea>, </idea>, <mod>, </mod>: special" in found["special_tags"]
    assert "add_tokens" in found["special_tags"]
    assert "reward.py:2: skip_special_tokens=True" in found["code"]
    show(result)
    assert "Remedy: Pass skip_special_tokens=False" in capsys.readouterr().out


@pytest.mark.parametrize(("rows", "left_out"), [([], "input rows"), (["embed_tokens"], "output rows")])
def test_lora_leaves_new_rows_frozen(base, data, tmp_path, rows, left_out):
    model, tokenizer = train_adapter(base, tmp_path / "adapter", rows=rows)
    assert ANSWER not in tokenizer.decode(greedy(model, tokenizer))
    found = faults(verbatim.audit(tmp_path / "adapter"))
    assert found.keys() == {"frozen_rows"}
    assert f"their {left_out} were left out of the adapter" in found["frozen_rows"]
    assert "trainable_token_indices" in found["frozen_rows"]

    # Merged by its author, it shows only in the rows' values and in the tags' probabilities.
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    found = faults(verbatim.audit(tmp_path / "merged", data=data))
    assert found.keys() == {"frozen_rows", "low_probability"}
    assert "<idea>, </idea>, <mod>, </mod>: their output rows still equal the mean row" in found["frozen_rows"]


def test_a_script_that_sets_the_tokenizer_up_its_own_way_gets_other_ids(healthy, base, data, tmp_path):
    folder, model, tokenizer = healthy
    own = AutoTokenizer.from_pretrained(base)
    own.add_tokens(sorted(TAGS))
    assert own.decode(greedy(model, tokenizer), skip_special_tokens=True) == "</idea>abc</mod><idea>[1]<mod>"
    verbatim.merge(folder, tmp_path)
    own.save_pretrained(tmp_path)
    assert "no longer the tokenizer that was trained with" in faults(verbatim.audit(tmp_path))["tokenizer_drift"]
    (tmp_path / "frozen_tokenizer.json").unlink()
    found = faults(verbatim.audit(tmp_path, against=folder, data=data))
    assert found.keys() == {"tokenizer_drift", "low_probability"}
    assert "<idea> is regular token 272 here and regular token 270 there" in found["tokenizer_drift"]
    assert "Add tags in one place" in found["tokenizer_drift"]


@pytest.mark.parametrize(
    ("rows", "message"), [(BOTH_ROWS, "trained rows for IDs from 270"), ([], "grew the embedding")]
)
def test_an_adapter_saved_without_its_tokenizer(base, tmp_path, rows, message):
    train_adapter(base, tmp_path, rows=rows, steps=1, with_tokenizer=False)
    found = faults(verbatim.audit(tmp_path, tags=["<idea>"]))["tokenizer_drift"]
    assert message in found
    assert "<idea>: not among this tokenizer's added tokens" in found


def test_tags_with_no_rows_and_a_false_tie_flag(healthy, base, data, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.save_pretrained(tmp_path)
    healthy[2].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    found = faults(verbatim.audit(tmp_path, data=data))
    assert "have no rows" in found["frozen_rows"]
    assert "two different matrices" in found["tying"]


def test_our_own_rows_fail_untrained_and_pass_trained_with_a_tag_that_no_answer_has(base, data, tmp_path):
    trainer = start_stage(base, model={"tags": [*TAGS, "<asked>"]}, train={"steps": 60})
    trainer.save(tmp_path / "untrained")
    assert "still equal the mean of its pieces" in faults(verbatim.audit(tmp_path / "untrained"))["frozen_rows"]
    for _ in range(40):
        trainer.step(written_groups(trainer.tokenizer, ANSWER))
    trainer.save(tmp_path / "trained")
    assert [verbatim.audit(tmp_path / "trained", data=file).verdict for file in (None, data)] == ["unknown", "pass"]


def test_turn_markers_are_no_tags_and_an_edited_template_is_drift(healthy, tmp_path):
    stock = make_model(tmp_path / "stock", tokenizer=make_tokenizer(template="<hypothesis>{{ messages }}</hypothesis>"))
    assert verbatim.audit(stock).verdict == "unknown"
    merged = verbatim.merge(healthy[0], tmp_path / "merged").dir
    (merged / "chat_template.jinja").write_text("{{ messages }}")
    assert "the chat template differs" in faults(verbatim.audit(merged))["tokenizer_drift"]


def test_drift_and_the_templates_verdicts(base, tmp_path, capsys):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "hello"}] * 2)
    (tmp_path / "template.jinja").write_text(FORGETFUL)
    result = verbatim.audit(base, data=data, drift=True, max_tokens=20, template=tmp_path / "template.jinja")
    assert (bool(result.template.user), result.template.reasoning.status) == (True, "rewritten")
    drift, tokenizer = result.drift, AutoTokenizer.from_pretrained(base)
    assert 0 < drift.changed_completions <= drift.completions == 8  # random bytes are seldom UTF-8
    assert 0 < drift.changed_tokens < drift.tokens <= 160
    assert all(
        e.sampled != e.encoded and e.sampled_pieces == tokenizer.batch_decode([[t] for t in e.sampled])
        for e in drift.examples
    )
    show(result)
    assert f"would change {drift.changed_completions} of 8 completions" in capsys.readouterr().out


@pytest.mark.cluster
def test_the_command_prints_json_and_fails_on_a_fault(healthy):
    result = command("audit", str(healthy[0]), "--json", "--tag", "<gone>")
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], report["tokens"][-1]["rows"]["output"]["origin"]) == (
        1,
        "fail",
        "adapter",
    )


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("tok.batch_decode(ids,\n skip_special_tokens = True)", 1),
        ("tok.decode(ids, True)", 1),
        ("options = {'skip_special_tokens': True, **more}", 1),
        ("params.skip_special_tokens = options['x'] = True\nparams.skip_special_tokens = True", 2),
        ("vllm.SamplingParams(temperature=1)", 1),
        ("from vllm import SamplingParams as P\nP(**options)", 1),
        ("SamplingParams(skip_special_tokens=True)", 1),
        ("SamplingParams(skip_special_tokens=False); SamplingParams(detokenize=False)", 0),
        ("# skip_special_tokens=True\ntext = 'skip_special_tokens=True'; tok.decode(ids)", 0),
    ],
)
def test_the_code_scan(source, count):
    assert len(scan_source(source.encode(), "a.py")) == count


def test_the_code_scan_leaves_environments_out_and_names_what_it_cannot_read(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "pyvenv.cfg").touch()
    for name, text in {"env/a.py": "SamplingParams()", "b.py": "SamplingParams()", "c.py": "print 1"}.items():
        (tmp_path / name).write_text(text)
    [hit], [unread] = scan(tmp_path)
    assert hit.place == f"{tmp_path / 'b.py'}:1"
    assert "c.py" in unread
