"""One contract for both engines. The learner is the judge of their logprobs."""

import asyncio
import itertools
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from actors.engines import PREFILL_TOKENS, Context, EngineSettings, Request, cache, create_engine, scoring
from common.chat.conversation import Conversation
from common.config import ModelConfig
from common.errors import GapError, InputError, RunError
from common.groups import GroupId
from common.hardware import Hardware
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import NO_ID, NO_LOGPROB, Episode, Group, from_table, to_sequences, to_table
from learner.model.packing import WeightedEpisode, pack
from tests.tiny import (
    ARCHITECTURES,
    TAGS,
    as_sequence,
    assistant,
    freeze,
    honest_group,
    make_config,
    make_row,
    new_trainer,
    own_logprobs,
    user,
    write_files,
)

PROMPT = tuple(range(10, 50))  # longer than a sliding window, and than a block of vLLM's prefix cache
GAP = 1e-4  # the largest difference between two logprobs of a token in fp32
VLLM, SLOW = pytest.mark.vllm, pytest.mark.slow
TAGGED = {  # the architecture, its spare rows, and LoRA
    "tied-grown": ("llama", 0, {"rank": 4}),
    "untied-padded": ("nemotron", 50, {"rank": 4}),
    "untied-grown-all-weights": ("nemotron", 0, None),
}


class Pair:
    """An engine and a learner on one model."""

    def __init__(self, engine, folder, frozen, scratch, rollout=None, device="cpu", top_logprobs=0, **model):
        self.config = make_config(
            folder, model=model, rollout={"engine": engine, "temperature": 0.5, **(rollout or {})}
        )
        self.stop_ids = Tokenizer(frozen).stop_ids
        self.trainer = new_trainer(self.config, frozen, device, 256)
        self.folders = (scratch / str(index) for index in itertools.count())
        self.runner = asyncio.Runner()
        settings = EngineSettings(
            self.trainer.settings.source.base,
            self.config.rollout,
            Hardware(device),
            frozen.id_count,
            self.stop_ids,
            256,
            frozen.rows_needed,
            top_logprobs=top_logprobs,
            records_experts=True,
            image_files=frozen.files() if frozen.takes_images else {},
        )

        async def start():
            return create_engine(settings)

        self.engine = self.runner.run(start())
        assert self.engine.name == engine

    def generate(self, *requests):
        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return self.runner.run(together())

    def learn(self):
        self.trainer.step([honest_group(self.trainer, [[1, 2], [3, 4]], [0, 1])])

    def export(self):
        return write_files(self.trainer.export(), next(self.folders))

    def update(self, folder=None):
        self.runner.run(self.engine.load(folder or self.export(), self.trainer.version))

    def gap(self, prompt=PROMPT):
        requests = [Request(prompt, (1, 2, 3), 12, 0.5), Request(prompt[:3], (4, 5), 20, 0.5)]
        rows = [
            as_sequence(s, r.prompt_ids) for r, out in zip(requests, self.generate(*requests), strict=True) for s in out
        ]
        return self.trainer.probe([Group(GroupId(0, 0), 0, tuple(Episode((row,)) for row in rows))], "it").max

    def close(self):
        self.engine.close()
        self.runner.close()


@pytest.fixture(scope="module")
def make_pair(model_folder, frozen, tmp_path_factory):
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    pairs = {}

    def make(engine, architecture="llama", lora=True, dtype="float32"):
        if (key := (engine, architecture, lora, dtype)) not in pairs:
            scratch, lora = tmp_path_factory.mktemp("weights"), {"rank": 4} if lora else None
            pairs[key] = Pair(engine, model_folder(architecture), frozen, scratch, lora=lora, dtype=dtype)
        return pairs[key]

    yield make
    for pair in pairs.values():
        pair.close()


@pytest.fixture(params=["torch", pytest.param("vllm", marks=VLLM)])
def engine(request):
    return request.param


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all-weights"])
def test_logprobs_agree_with_the_learner_after_every_update(make_pair, engine, lora):
    pair = make_pair(engine, lora=lora)
    assert pair.gap() < GAP
    for _ in range(3):  # the prompt is the same each time, so a prefix cache that outlived its weights would show
        pair.learn()
        pair.update()
        assert pair.gap() < GAP


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all-weights"])
def test_a_skipped_update_trips_the_guard(make_pair, engine, lora):
    pair = make_pair(engine, lora=lora)
    old = pair.export()
    pair.learn()
    pair.update(old)  # the engine takes the new version number, with the old weights
    with pytest.raises(GapError):
        pair.gap()
    pair.update()
    assert pair.gap() < GAP


def test_a_stale_head_trips_the_guard(make_pair, engine):
    pair = make_pair(engine, "nemotron", lora=False)  # its head is not tied
    old = load_file(pair.export() / "model.safetensors")["lm_head.weight"]
    pair.learn()
    file = pair.export() / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | {"lm_head.weight": old}, file)
    pair.update(file.parent)
    with pytest.raises(GapError):
        pair.gap()
    pair.update()
    assert pair.gap() < GAP


def test_samples_end_on_either_end_token_and_never_use_a_spare_row(make_pair, frozen, engine):
    pair = make_pair(engine)
    samples = []
    for seed in range(0, 96, 4):  # no more than it takes, as vLLM is slow without a GPU
        samples += pair.generate(Request(PROMPT, tuple(range(seed, seed + 4)), 60, 2.0))[0]
        ended = [sample for sample in samples if sample.finish_reason == "stop"]
        if len({sample.token_ids[-1] for sample in ended}) > 1 and len(ended) < len(samples):
            break
    assert {sample.token_ids[-1] for sample in ended} == set(pair.stop_ids)
    assert len(pair.stop_ids) == 2
    assert len(ended) < len(samples)
    for sample in samples:
        assert max(sample.token_ids) < frozen.id_count
        assert not set(sample.token_ids[:-1]) & set(pair.stop_ids)
        assert sample in ended or (sample.finish_reason, len(sample.token_ids)) == ("length", 60)
        expected = own_logprobs(pair.trainer.policy.model, as_sequence(sample, PROMPT), frozen.id_count, 2.0)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=GAP)


def test_a_seed_decides_its_sample_whatever_else_is_in_the_batch(make_pair, engine):
    pair = make_pair(engine)
    [[alone]] = pair.generate(Request(PROMPT, (2**62,), 10, 2.0))
    _, [other, again] = pair.generate(Request((1, 2), (1, 2, 3), 4, 1.0), Request(PROMPT, (7, 2**62), 10, 2.0))
    assert alone.token_ids == again.token_ids != other.token_ids


def test_tokens_are_drawn_with_the_probabilities_that_are_reported(make_pair, engine):
    [samples] = make_pair(engine).generate(Request((1, 2, 3), tuple(range(600)), 1, 0.25))
    likeliest = max(samples, key=lambda sample: sample.logprobs[0])
    probability = np.exp(likeliest.logprobs[0])
    share = np.mean([sample.token_ids == likeliest.token_ids for sample in samples])
    assert abs(share - probability) < 4 * np.sqrt(probability * (1 - probability) / 600) + 1e-3


def test_temperature_zero_takes_the_likeliest_token(make_pair, frozen, engine):
    pair = make_pair(engine)
    [[first, second]] = pair.generate(Request(PROMPT, (1, 2), 1, 0))
    scores = [
        own_logprobs(pair.trainer.policy.model, make_row(PROMPT, [t]), 270).item() for t in range(frozen.id_count)
    ]
    assert first.token_ids == second.token_ids == [np.argmax(scores)]


def test_a_watcher_cuts_after_the_token_that_it_accepts(make_pair, engine):
    pair = make_pair(engine)
    request = Request(PROMPT, (3,), 12, 0.5)
    [whole], [cut] = pair.generate(request, replace(request, is_complete=lambda ids: len(ids) == 3))
    assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:3], "stop")
    assert cut.logprobs == pytest.approx(whole.logprobs[:3], abs=GAP)


@pytest.mark.usefixtures("make_pair")
@pytest.mark.parametrize(
    ("engine", "architecture"),
    [
        *(("torch", name) for name in ("gemma2", "granite", "hybrid", "mamba")),
        pytest.param("vllm", "llama", marks=[VLLM, SLOW]),
    ],
)
def test_a_teacher_scores_as_the_models_own_forward_does(model_folder, frozen, engine, architecture, monkeypatch):
    monkeypatch.setattr(scoring, "PREFILL_TOKENS", 50)
    folder = model_folder(architecture, spare=0 if engine == "vllm" else 50)
    config = make_config(folder, model={"lora": None}, rollout={"engine": engine, "temperature": 0.5})
    rows = [Context(PROMPT, [1, 2, 3]), Context(PROMPT, [4]), Context(PROMPT, [9] * 20), Context((7,), [8, 9])]

    async def score():
        settings = EngineSettings(config.model, config.rollout, Hardware(), frozen.id_count, (), 256, top_k=5)
        with closing(create_engine(settings)) as teacher:
            first, second = await asyncio.gather(teacher.score(rows[:3]), teacher.score(rows[3:]))
            return first + second

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for row, found in zip(rows, asyncio.run(score()), strict=True):
        logits = model(torch.tensor([[*row.prompt, *row.sampled]])).logits[0, len(row.prompt) - 1 : -1]
        own = logits[:, : frozen.id_count].log_softmax(-1).detach()
        expected = torch.cat([own.gather(1, torch.tensor(row.sampled)[:, None]), own.topk(5).values], 1)
        np.testing.assert_allclose(found, expected, atol=GAP)


def assert_exact_across_an_update(pair, watches):
    """Each token has the logprob that the weights which it names give it, in the whole of its context."""
    pair.update()
    model, version = pair.trainer.policy.model, pair.trainer.version
    old = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    pair.learn()
    length = 200 if pair.engine.name == "torch" else 30  # enough to outlast the update's start
    folder, requests = pair.export(), [Request(prompt, (1, 2, 3), length, 0.1) for prompt in (PROMPT, PROMPT[:5])]

    async def update_meanwhile():
        loop, begun = asyncio.get_running_loop(), asyncio.Event()

        def watch(ids):
            if len(ids) == 3:
                loop.call_soon_threadsafe(begun.set)
            return watches and len(ids) == length - 5

        going = asyncio.gather(*(pair.engine.generate(replace(request, is_complete=watch)) for request in requests))
        await begun.wait()
        await pair.engine.load(folder, version + 1)
        return await going

    found = pair.runner.run(update_meanwhile())
    rows = [
        as_sequence(s, request.prompt_ids) for request, samples in zip(requests, found, strict=True) for s in samples
    ]
    assert any({version, version + 1} <= set(row.columns["policy_versions"]) for row in rows)
    new = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for label, state in enumerate((old, new), version):
        model.load_state_dict(state)
        for row in rows:
            sampled, versions = (
                column[row.loss_mask == 1] for column in (row.columns["logprobs"], row.columns["policy_versions"])
            )
            expected = own_logprobs(model, row, 270, 0.1).detach().numpy()
            assert sampled[versions == label] == pytest.approx(expected[versions == label], abs=GAP)
            assert list(versions) == sorted(versions)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all-weights"])
def test_weights_change_in_mid_generation(make_pair, engine, lora):
    assert_exact_across_an_update(make_pair(engine, lora=lora), watches=lora)


@pytest.mark.parametrize("architecture", ["qwen3", "hybrid", "mamba"])
def test_weights_change_under_a_window_and_under_a_models_own_cache(make_pair, architecture, monkeypatch):
    monkeypatch.setattr(cache, "PREFILL_TOKENS", 50)
    assert_exact_across_an_update(make_pair("torch", architecture), watches=False)


def test_rows_join_a_running_batch_within_the_cache(model_folder, frozen, tmp_path):
    row_gb = 2 * 2 * 32 * 4 * 256 / 1e9  # layers, keys and values, their width, fp32, the longest sequence
    with closing(Pair("torch", model_folder(), frozen, tmp_path, {"cache_gb": 3.5 * row_gb})) as pair:
        requests = [Request(PROMPT[: 3 + 5 * n], tuple(range(1 + n % 5)), 3 + 7 * n % 11, 0.5) for n in range(8)]
        alone = [pair.generate(request)[0] for request in requests]
        heights = []
        pair.engine._model.lm_head.register_forward_hook(lambda layer, inputs, output: heights.append(len(output)))
        together = pair.generate(*requests)
    assert max(heights) == 3
    for first, second in zip(itertools.chain(*alone), itertools.chain(*together), strict=True):
        assert first.token_ids == second.token_ids
        assert first.logprobs == pytest.approx(second.logprobs, abs=GAP)


def test_the_earliest_steps_requests_get_room_first(model_folder, frozen, tmp_path):
    order = []
    with closing(Pair("torch", model_folder(), frozen, tmp_path, {"max_sequences": 1})) as pair:
        pair.generate(*(Request(PROMPT, (1,), 1, 1.0, lambda ids, s=s: order.append(s), s) for s in (3, 1, 2, 1)))
    assert order == [1, 1, 2, 3]


@VLLM
@SLOW
@pytest.mark.usefixtures("make_pair")
@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all-weights"])
def test_vllm_with_tensor_parallelism_takes_updates_and_tag_rows(model_folder, tmp_path, lora):
    folder = model_folder(spare=0, intermediate_size=128)
    frozen = freeze(ModelConfig(name=str(folder), tags=TAGS))
    rollout = {"tensor_parallel": 2}
    with closing(Pair("vllm", folder, frozen, tmp_path, rollout, lora=lora, tags=TAGS)) as pair:
        for _ in range(2):
            pair.trainer.step([honest_group(pair.trainer, [list(frozen.tags.values()), [1, 2]], [1, 0])])
            pair.update()
            assert pair.gap() < GAP


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_torch_engine_on_each_architecture(make_pair, architecture):
    pair = make_pair("torch", architecture)
    assert (pair.engine.why_native is None) == (architecture != "mamba"), pair.engine.why_native
    pair.learn()
    pair.update()
    assert pair.gap() < GAP


@pytest.mark.parametrize("history", ["buffer", "template"])
def test_logprobs_agree_with_the_learner_across_turns(make_pair, frozen, engine, history):
    pair, tokenizer = make_pair(engine), Tokenizer(frozen)
    conversation, turns = Conversation(tokenizer, [user("hello")], [], history), []
    for seed in range(4):
        [[sample]] = pair.generate(Request(tuple(conversation.context), (seed,), 8, 0.5))
        turns.append(sample.as_turn(conversation.context))
        conversation.extend(sample.token_ids, assistant(f" {tokenizer.text(sample.token_ids)}"), [user("again")])
    episode = Episode(to_sequences(turns))
    assert len(episode.sequences) == (1 if history == "buffer" else 4)
    assert pair.trainer.probe([Group(GroupId(0, 0), 0, (episode,))], "it").max < GAP


def test_more_prompts_than_one_prefill_takes(make_pair, frozen, engine):
    requests = [Request((index, *range(230)), (index,), 2, 1.0) for index in range(40)]
    pair = make_pair(engine)
    for request, [sample] in zip(requests, pair.generate(*requests), strict=True):
        expected = own_logprobs(pair.trainer.policy.model, as_sequence(sample, request.prompt_ids), frozen.id_count)
        assert sample.finish_reason
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=GAP)


def test_the_torch_engine_prefills_no_more_than_its_limit_at_once(make_pair):
    pair, passes = make_pair("torch"), []
    embedding = pair.engine._model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel())):
        pair.generate(*(Request((index, *range(230)), (index,), 1, 1.0) for index in range(40)))
    assert max(passes) <= PREFILL_TOKENS < sum(passes) == 40 * 231


def test_top_k_and_top_p_narrow_an_evaluations_samples(make_pair, frozen, engine):
    pair = make_pair(engine)
    rows = [make_row((1, 2, 3), [token]) for token in range(frozen.id_count)]
    shares = np.exp([own_logprobs(pair.trainer.policy.model, row, frozen.id_count).item() for row in rows])
    ranked = np.argsort(-shares)
    request = Request((1, 2, 3), tuple(range(80)), 1, 1.0)
    top_k, top_p = pair.generate(replace(request, top_k=3), replace(request, top_p=float(shares.max()) * 1.05))
    assert {sample.token_ids[0] for sample in top_k} == set(ranked[:3])
    assert {sample.token_ids[0] for sample in top_p} == set(ranked[:2])


@pytest.mark.usefixtures("make_pair")
@pytest.mark.parametrize(
    ("engine", "shape"),
    [
        *(("torch", shape) for shape in TAGGED),
        pytest.param("vllm", "untied-padded", marks=VLLM),
        pytest.param("vllm", "tied-grown", marks=[VLLM, SLOW]),
        pytest.param("vllm", "untied-grown-all-weights", marks=[VLLM, SLOW]),
    ],
)
def test_trained_tag_rows_reach_the_engine(engine, model_folder, tmp_path, shape):
    architecture, spare, lora = TAGGED[shape]
    folder = model_folder(architecture, spare=spare)
    frozen = freeze(ModelConfig(name=str(folder), tags=TAGS))
    tags = list(frozen.tags.values())
    with closing(Pair(engine, folder, frozen, tmp_path, lora=lora, tags=TAGS)) as pair:
        for _ in range(2):
            for _ in range(6):
                pair.trainer.step([honest_group(pair.trainer, [tags, [1, 2]], [1, 0], prompt=PROMPT)])
            pair.update()
            assert pair.gap() < GAP
        [[sample]] = pair.generate(Request(PROMPT, (1,), len(tags), 0))
        assert sample.token_ids == tags


def test_a_later_turn_finds_its_context_in_the_cache(make_pair, engine):
    pair, prompt = make_pair(engine), tuple(range(60, 260))
    [[first]] = pair.generate(Request(prompt, (1,), 4, 1.0, episode=1))
    [[second]] = pair.generate(Request((*prompt, *first.token_ids, 1, 2), (2,), 1, 1.0, episode=1))
    assert first.prefilled == len(prompt)
    assert 3 <= second.prefilled <= 3 + 64  # vLLM keeps whole blocks


@VLLM
@pytest.mark.usefixtures("make_pair")
def test_suffix_speculation_keeps_the_logprobs_and_a_biased_kind_is_refused(model_folder, frozen, tmp_path):
    def start(**options):
        rollout = {"vllm": {"speculative_config": {"method": "suffix", **options}}}
        return Pair("vllm", model_folder(), frozen, tmp_path, rollout, lora={"rank": 4})

    with pytest.raises(InputError, match="the gradient would be biased"):
        start(rejection_sample_method="fly")
    with closing(start()) as pair:
        pair.learn()
        pair.update()
        for seed in range(2):  # at this temperature a sample mostly repeats the one before, so drafts are accepted
            [[sample]] = pair.generate(Request(PROMPT, (seed,), 16, 0.05))
            row = as_sequence(sample, PROMPT)
            expected = own_logprobs(pair.trainer.policy.model, row, frozen.id_count, 0.05)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=20 * GAP)
            assert set(sample.versions) == {1}
        assert pair.gap() < GAP


@VLLM
def test_an_adapter_that_vllm_would_ignore_is_refused(make_pair):
    pair = make_pair("vllm")
    file = pair.export() / "adapter_model.safetensors"
    save_file({name.replace(".layers.", ".blocks."): tensor.clone() for name, tensor in load_file(file).items()}, file)
    with pytest.raises(RunError, match="no place for 14 of the adapter's layers"):
        pair.update(file.parent)
    pair.update()


def test_a_hundred_updates_in_bf16_leave_the_base_weights_alone(make_pair):
    pair = make_pair("torch", dtype="bfloat16")
    before = [parameter.clone() for parameter in pair.engine._model.parameters()]
    pair.learn()
    for _ in range(100):
        pair.update()
    pair.gap()  # raises above the limit for bf16
    for model in (pair.engine._model, pair.trainer.policy.model):
        after = [parameter for name, parameter in model.named_parameters() if "lora_" not in name]
        assert all(torch.equal(old, new) for old, new in zip(before, after, strict=True))


TRUNCATED = Request(PROMPT, (1, 2, 3), 8, 0.1, top_p=0.9, top_k=20)


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=VLLM)])
def truncating(request, make_pair, model_folder, frozen, tmp_path_factory):
    """A pair that trains with top-p and top-k, and records the likeliest tokens."""
    rollout, scratch = {"temperature": 0.1, "top_p": 0.9, "top_k": 20}, tmp_path_factory.mktemp("weights")
    with closing(Pair(request.param, model_folder(), frozen, scratch, rollout, top_logprobs=8)) as pair:
        pair.learn()
        pair.update()
        yield pair


def as_received(episodes, frozen):
    return from_table(to_table(Group(GroupId(0, 0), 0, tuple(episodes)), frozen.fingerprint), frozen)


def assert_top_logprobs_agree(pair, group):
    [batch] = pack([[WeightedEpisode(episode, 0) for episode in group.episodes]], 1000)
    ids, logprobs = batch.columns["top_ids"], batch.columns["top_logprobs"]
    assert (ids.shape, ids.dtype, logprobs.dtype) == ((len(batch.targets), 8), np.int32, np.float32)
    assert ((ids == NO_ID) == (logprobs == NO_LOGPROB)).all()
    assert (np.diff(logprobs) <= 0).all()
    assert (logprobs[:, 0] >= batch.columns["logprobs"]).all()
    np.testing.assert_allclose(pair.trainer.policy(batch)[-1].detach(), logprobs, atol=GAP)
    return batch.columns


def test_truncated_logprobs_agree_with_the_learner(truncating, frozen):
    watched = replace(TRUNCATED, seeds=(4,), is_complete=lambda ids: len(ids) == 3)
    samples, [cut] = truncating.generate(TRUNCATED, watched)
    context = (*PROMPT, *cut.token_ids, 1, 2)
    [[later]] = truncating.generate(replace(TRUNCATED, prompt_ids=context, seeds=(5,), top_p=1))
    episodes = [Episode((as_sequence(sample, PROMPT),)) for sample in samples]
    group = as_received([*episodes, Episode(to_sequences([cut.as_turn(PROMPT), later.as_turn(context)]))], frozen)
    assert truncating.trainer.probe([group], "it").max < GAP
    columns = assert_top_logprobs_agree(truncating, group)
    assert (columns["kept_counts"].min(), columns["kept_counts"].max()) == (1, 20)
    assert ((columns["top_ids"] != NO_ID).sum(1) == columns["kept_counts"].clip(max=8)).all()
    without_sets = [Episode((as_sequence(replace(sample, kept=[]), PROMPT),)) for sample in samples]
    with pytest.raises(GapError):
        truncating.trainer.probe([as_received(without_sets, frozen)], "it")


def test_evaluation_keeps_its_meaning_beside_truncated_training(truncating, frozen):
    requests = Request(PROMPT, (1, 2), 6, 2.0), Request(PROMPT, (1,), 3, 0), Request(PROMPT, (1, 2), 4, 0.1)
    hot, [greedy], whole, trained = truncating.generate(*requests, replace(TRUNCATED, seeds=(1,), max_tokens=4))
    assert trained[0].kept
    for sample, temperature in [*((sample, 2.0) for sample in hot), (greedy, 1.0)]:
        assert not sample.kept
        row = as_sequence(sample, PROMPT)
        expected = own_logprobs(truncating.trainer.policy.model, row, frozen.id_count, temperature)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=GAP)
    assert greedy.token_ids == [ids[0] for ids in greedy.top_ids]
    assert_top_logprobs_agree(truncating, as_received([Episode((as_sequence(s, PROMPT),)) for s in whole], frozen))


@pytest.mark.parametrize("truncating", [pytest.param("vllm", marks=VLLM)], indirect=True)
def test_vllm_does_not_send_an_untruncated_requests_sets(truncating, monkeypatch):
    sizes, extend = [], truncating.engine._extend

    def measuring(sample, part, request):
        sizes.append([len(ids) for ids in part.sampling_mask.token_ids])
        extend(sample, part, request)

    monkeypatch.setattr(truncating.engine, "_extend", measuring)
    truncating.generate(Request(PROMPT, (1,), 2, 1.0), Request(PROMPT, (1,), 2, 1.0, top_k=20))
    assert sorted(sizes) == [[0, 0], [20, 20]]


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[VLLM, SLOW])])
@pytest.mark.usefixtures("make_pair")
def test_a_4_bit_base_is_sampled_as_the_learner_has_it(engine, model_folder, frozen, tmp_path):
    with closing(Pair(engine, model_folder(), frozen, tmp_path, quantization="nf4")) as pair:
        pair.learn()
        pair.update()
        assert pair.gap() < GAP


def test_it_records_the_experts_that_the_learner_would_pick(engine, make_pair):
    pair = make_pair(engine, "moe", lora=False)  # without a GPU, vLLM has no LoRA for a model with experts
    requests = [Request(PROMPT, (1, 2, 3), 6, 1), Request(PROMPT[:3], (4,), 9, 1, lambda ids: len(ids) == 4)]
    rows = [
        as_sequence(s, r.prompt_ids) for r, out in zip(requests, pair.generate(*requests), strict=True) for s in out
    ]
    assert [row.columns["experts"].shape for row in rows] == [(row.loss_mask.sum(), 4) for row in rows]
    [batch] = pack([[WeightedEpisode(Episode((row,)), 0) for row in rows]], 256)
    pair.trainer.policy(batch)
    assert not pair.trainer.policy.rerouted[batch].any()


@VLLM
@SLOW
@pytest.mark.usefixtures("make_pair")
def test_vllm_starts_without_replay_where_its_arguments_rule_that_out(model_folder, frozen, tmp_path, caplog):
    rollout = {"vllm": {"enable_prefix_caching": False}}
    with closing(Pair("vllm", model_folder("moe"), frozen, tmp_path, rollout, lora=None)) as pair:
        assert pair.gap() < GAP
    assert "no routing replay with these arguments: AuxOutput Connector requires prefix caching" in caplog.text


def test_a_router_that_picks_in_its_own_way_leaves_no_record(model_folder, frozen, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "phimoe", ("phimoe", {"num_local_experts": 4}))
    with closing(Pair("torch", model_folder("phimoe"), frozen, tmp_path, lora=None)) as pair:
        [[sample]] = pair.generate(Request(PROMPT, (1,), 4, 1))
        assert pair.gap() < GAP
    assert "experts" not in sample.as_turn(PROMPT).columns
