import json
from dataclasses import replace
from datetime import date

import pytest

from actors.rollout.recorder import stop_watch
from common.chat.prompts import prompt_ids
from common.config import ModelConfig
from common.data.examples import Example
from common.errors import FingerprintError, InputError
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from tests.tiny import freeze, make_model, make_tokenizer

CHAT = [{"role": "user", "content": "hello"}]


def row(prompt):
    return Example(0, "train.jsonl:7", prompt, {})


def thaw(folder, today=None, **options):
    return Tokenizer(freeze(ModelConfig(name=str(make_model(folder, tokenizer=make_tokenizer(**options)))), today))


def test_freezing_twice_gives_one_fingerprint(model_folder):
    first, second = (freeze(ModelConfig(name=str(model_folder())), date(2020, 1, 1)) for _ in range(2))
    assert first.fingerprint == second.fingerprint


def test_a_mismatch_says_what_differs(frozen, tmp_path):
    tokenizer = make_tokenizer(template="{{ messages }}")
    tokenizer.add_tokens(["<new>"])
    other = freeze(ModelConfig(name=str(make_model(tmp_path, tokenizer=tokenizer))))
    with pytest.raises(FingerprintError, match=r"differ in added_tokens, chat_template, id_count"):
        frozen.require_same(other, "it")


def test_a_copy_that_was_changed_on_the_way_is_refused(frozen):
    with pytest.raises(FingerprintError, match="this process's copy"):
        Tokenizer(replace(frozen, data=frozen.data.replace(b"assistant", b"Assistant")))


def test_a_library_that_encodes_differently_is_caught_by_the_probes(frozen):
    fields = frozen.fields()
    backend = json.loads(fields["backend"]) | {"normalizer": {"type": "NFC"}}
    with pytest.raises(FingerprintError, match="the run froze it as"):
        Tokenizer(FrozenTokenizer.of(json.dumps(fields | {"backend": json.dumps(backend)}).encode()))


@pytest.mark.parametrize("prompt", [CHAT, "hello", "<s>hello"])
def test_there_is_exactly_one_bos(tmp_path, prompt):
    tokenizer = thaw(tmp_path, bos=True)
    ids, bos = prompt_ids(tokenizer, row(prompt)), tokenizer.transformers.bos_token_id
    assert (ids[0], ids.count(bos)) == (bos, 1)


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}x{% endif %}"])
def test_a_chat_renders_as_in_transformers(tmp_path, start):
    template = start + make_tokenizer().chat_template
    expected = make_tokenizer(template=template).apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(thaw(tmp_path, template=template), row(CHAT)) == expected


def test_a_template_that_reads_the_clock_gets_the_frozen_date(tmp_path):
    template = "{% if strftime_now is defined %}{{ strftime_now('%-d %b %Y, 100%%d') + '!' }}{% endif %}"
    tokenizer = thaw(tmp_path, date(2001, 2, 3), template=template)
    assert tokenizer.text(prompt_ids(tokenizer, row(CHAT))) == "3 Feb 2001, 100%d!"


@pytest.mark.parametrize(
    ("template", "message"), [("{{ raise_exception('no users') }}", "no users"), (None, "no chat template")]
)
def test_a_prompt_that_cannot_be_rendered_is_named(tmp_path, template, message):
    with pytest.raises(InputError, match=rf"train\.jsonl:7: .*{message}"):
        prompt_ids(thaw(tmp_path, template=template), row(CHAT))


def test_rewards_see_special_tags_and_no_end_token(frozen):
    tokenizer = Tokenizer(frozen)
    for end in ("<|im_end|>", "<|end|>"):
        assert tokenizer.text(tokenizer.encode(f"<hypothesis>x</hypothesis>{end}")) == "<hypothesis>x</hypothesis>"


@pytest.mark.parametrize(("stop", "text", "kept"), [("..", "ab...hello", "ab..."), ("好", "你好世界", "你好")])
def test_a_stop_string_keeps_the_whole_token_that_completes_it(frozen, stop, text, kept):
    tokenizer = Tokenizer(frozen)
    ids = tokenizer.encode(text)
    end = next(count for count in range(1, len(ids)) if stop_watch(tokenizer, [stop])(ids[:count]))
    assert ids[:end] == tokenizer.encode(kept)


def test_an_empty_chat_template_is_refused(model_folder, tmp_path):
    (path := tmp_path / "empty.jinja").write_text("\n")
    with pytest.raises(InputError, match="the chat template is empty"):
        freeze(ModelConfig(name=str(model_folder()), chat_template=path))
