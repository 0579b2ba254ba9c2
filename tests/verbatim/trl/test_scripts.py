"""Each script in scripts/ is a TRL script. It runs as it is, and with that one import changed."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.templates import trl_templates
from tests import tiny

IMPORT = "from {} import GRPOConfig, GRPOTrainer\n"
LONG = pytest.mark.cluster
BOTH = pytest.mark.parametrize("package", [pytest.param("trl", marks=LONG), "verbatim.trl"])


@pytest.fixture
def run(package, model_folder, tmp_path, monkeypatch, request):
    def run(name, model=None):
        """Returns the script's variables, and its log's entries for training steps."""
        model = model or model_folder(spare=0)
        text = (Path(__file__).parent / "scripts" / name).read_text()
        assert text.count(IMPORT.format("trl")) == 1
        text = text.replace(IMPORT.format("trl"), IMPORT.format(package))
        for hub_name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"):
            text = text.replace(hub_name, str(model))
        Path(name).write_text(text)
        found = runpy.run_path(name, run_name="__main__")

        def logits(loaded):
            return loaded.eval()(torch.arange(5, 15)[None]).logits.detach()

        before = logits(base := AutoModelForCausalLM.from_pretrained(model))
        is_adapter = Path("trained/adapter_config.json").exists()
        saved = PeftModel.from_pretrained(base, "trained") if is_adapter else type(base).from_pretrained("trained")
        assert not torch.equal(logits(saved), before), "what was saved is not trained"
        return found, [entry for entry in found["trainer"].state.log_history if "reward" in entry]

    if package != "trl":
        request.getfixturevalue("ray_cluster")
    monkeypatch.chdir(tmp_path)
    return run


@LONG
@BOTH
def test_a_plain_reward(run):
    _, logs = run("plain_reward.py")
    assert [(log["step"], log["epoch"]) for log in logs] == [(2, 0.5), (4, 1)]
    assert [log["learning_rate"] for log in logs] == pytest.approx([7.5e-7, 2.5e-7])
    assert all(log["rewards/variety/mean"] == pytest.approx(log["reward"]) for log in logs)


@LONG
@BOTH
def test_weighted_rewards_with_none(run):
    _, logs = run("weighted_rewards.py")
    assert logs[-1]["kl"] > 0
    for log in logs:
        digits, letters, length = (
            log[f"rewards/{name}/mean"] for name in ("digits", "letters", "soft_overlong_punishment_reward")
        )
        assert log["reward"] == pytest.approx((2 * digits + 0.5 * letters) / 2 + length, abs=1e-6)


@LONG
@BOTH
def test_chat_data_with_peft(run):
    found, logs = run("chat_with_peft.py")
    assert [log["step"] for log in logs] == [2, 4]
    assert found["trainer"].state.log_history[-1]["eval_rewards/lower_case/mean"] > 0
    assert all(p.any() for name, p in found["model"].named_parameters() if "lora_B" in name)


def calling_model(folder):
    """After a newline it makes the right call or a wrong one, each of which is one token, and then it stops."""
    tokenizer = tiny.make_tokenizer(template=trl_templates()["qwen2_5"])
    calls = [json.dumps({"name": "multiply", "arguments": {"a": 3, "b": b}}) for b in (4, 5)]
    tokenizer.add_tokens(calls := [f"<tool_call>\n{call}\n</tool_call>" for call in calls])
    options = {"spare": 0, "tie_word_embeddings": False, "max_position_embeddings": 2048}
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder, tokenizer=tokenizer, **options))
    ids = tokenizer.convert_tokens_to_ids(calls)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name in (name for name in weights if any(part in name for part in ("o_proj", "down_proj", "lm_head"))):
        weights[name].zero_()
    for state, (last, following) in enumerate([(tokenizer.encode("\n"), ids), (ids, tokenizer.eos_token_id)]):
        weights["model.embed_tokens.weight"][last] = torch.eye(64)[state]
        weights["lm_head.weight"][following, state] = 3
    model.save_pretrained(folder, state_dict=weights)
    return folder


@LONG
@BOTH
def test_tools(run, tmp_path):
    _, logs = run("tools.py", calling_model(tmp_path / "model"))
    assert all(0 < log["reward"] <= 1 and log["tools/call_frequency"] >= 1 for log in logs)
    assert [log["tools/failure_frequency"] for log in logs] == [0, 0]


@BOTH
def test_a_callback(run):
    found, _ = run("callback.py")
    assert found["watcher"].heard == [
        ("evaluate", 0),
        ("save", 1),
        ("log", 2),
        ("evaluate", 3),
        ("save", 3),
        ("end", 3),
    ]
