"""Images in the learner and in the engines, against each model's own forward pass."""

from contextlib import closing
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

import verbatim
from actors.engines import Request, Sample, cache
from common.config import ModelConfig
from common.errors import InputError, RunError
from common.groups import GroupId
from common.model.trees import Tree
from common.model.vision import VisionTower
from common.tokenizer.image_processor import PROCESSORS
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import IMAGE_PLACES, PIXELS, Episode, Group, from_table, to_table
from learner.model.packing import WeightedEpisode, pack
from tests.actors.test_engines import GAP, SLOW, VLLM, Pair
from tests.seeing import SEEING, asking, context, noise, own_logprobs
from tests.tiny import (
    GPU,
    TAGS,
    as_sequence,
    freeze,
    gradient,
    make_config,
    new_trainer,
)

FIRST, LIKE_IT, TALL = noise(0), noise(1), noise(2, 16, 56)
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


def frozen_for(folder, **model):
    return freeze(ModelConfig(name=str(folder), image_processor={}, **model))


def learner(folder, device="cpu", train=None, **model):
    config = make_config(folder, model={"image_processor": {}, "dtype": "float32", **model}, train=train or {})
    trainer = new_trainer(config, freeze(config.model), device, 256)
    for name, weight in trainer.policy.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.05)
    return trainer, Tokenizer(trainer.tokenizer)


def answered(prompt, ids):
    return as_sequence(Sample(list(ids), [-1.0] * len(ids), [0] * len(ids)), prompt)


def forking_rows(tokenizer):
    """They fork at an image, after one, and between two of different sizes. One has no image."""
    prompts = [("a", FIRST, "b", TALL, "c"), ("a", LIKE_IT, "b", TALL, "c"), ("a", FIRST, "b", LIKE_IT), ("a", "b")]
    return [answered(context(tokenizer, *parts), ids) for parts in prompts for ids in ([1, 2, 3], [1, 4])]


def test_every_architecture_that_takes_images_is_tested():
    assert SEEING.keys() == PROCESSORS.keys()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", SEEING)
def test_a_packed_tree_has_the_logprobs_and_gradients_of_separate_rows(seeing_folder, kind, device):
    trainer, tokenizer = learner(seeing_folder(kind), device)
    assert not trainer.warnings
    policy, rows = trainer.policy, forking_rows(tokenizer)
    assert rows[0].token_ids.tolist() == rows[2].token_ids.tolist()
    [batch] = pack([[WeightedEpisode(Episode((row,)), 1) for row in rows]], 1000)
    assert len(batch.images) == 5  # each node's once
    weights = torch.linspace(-1, 2, len(batch.targets))
    backbone = policy.model.get_base_model().base_model
    with patch.object(backbone, "get_image_features", wraps=backbone.get_image_features) as tower:
        found = policy(batch)[0].cpu()
        assert tower.call_count == 3
    (found * weights).sum().backward()
    packed = gradient(policy.model)

    with policy.unfused():
        expected = torch.cat([own_logprobs(policy.model, row, trainer.tokenizer.id_count) for row in rows])
        (expected * weights).sum().backward()
    assert (expected[:3] - expected[5:8]).abs().max() > 100 * GAP  # the two images with equal IDs
    tolerance = GAP if device == "cpu" else 20 * GAP  # there the tower's convolution is in TF32
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert (packed - gradient(policy.model)).norm() < tolerance * packed.norm()


def test_positions_in_a_tree_are_those_of_each_row_alone(seeing_folder):
    trainer, tokenizer = learner(seeing_folder("qwen3_vl"))
    model, rows = trainer.policy.model.get_base_model(), forking_rows(tokenizer)
    [batch] = pack([[WeightedEpisode(Episode((row,)), 1) for row in rows]], 1000)
    given = []
    model.get_decoder().register_forward_pre_hook(lambda _, a, k: given.append(k["position_ids"]), with_kwargs=True)
    trainer.policy(batch)
    [positions], ends = given, np.repeat(np.arange(len(rows)), [row.loss_mask.sum() for row in rows])
    tree = Tree(batch.segments)
    for index, row in enumerate(rows[:6]):
        last = batch.sources[ends == index][-1]
        path = [at for at in range(last + 1) if last < tree.ends[at]]
        ids = torch.tensor(row.token_ids[None, :-1]).long()
        grids = torch.cat([torch.tensor(image.pixels["image_grid_thw"]) for image in row.images.values()])
        own, _ = model.model.get_rope_index(ids, (ids == model.config.image_token_id).int(), grids)
        assert torch.equal(positions[:, :, path], own) and own.max() < len(path) - 1


def test_a_group_carries_each_image_once_and_a_damaged_one_is_refused(seeing_folder, frozen):
    own = frozen_for(seeing_folder("qwen3_vl"))
    rows = forking_rows(Tokenizer(own))
    table = to_table(Group(GroupId(1, 0), 0, tuple(Episode((row,)) for row in rows)), own.fingerprint)
    assert [len(cell or ()) for cell in table[PIXELS].to_pylist()] == [3] + [0] * 7
    for row, episode in zip(rows, from_table(table, own).episodes, strict=True):
        assert episode.sequences[0].images == row.images
        for sent, arrived in zip(row.images.values(), episode.sequences[0].images.values(), strict=True):
            np.testing.assert_equal(dict(arrived.pixels), dict(sent.pixels))

    def changed(old, new):
        places = [spelt.replace(old, new) for spelt in table[IMAGE_PLACES].to_pylist()]
        return table.drop_columns(IMAGE_PLACES).append_column(IMAGE_PLACES, [places])

    (start, image), *_ = rows[0].images.items()
    with pytest.raises(RunError, match="an image has no pixels"):
        from_table(changed(image.digest, "0" * 64), own)
    with pytest.raises(RunError, match="an image is not where"):
        from_table(changed(f"[{start}, {start + len(image.ids)},", f"[{start}, 999,"), own)


ENGINES = [("torch", kind, "cpu") for kind in SEEING]
ENGINES += [pytest.param("torch", kind, "cuda", marks=GPU) for kind in ("qwen3_vl", "idefics3")]
ENGINES += [pytest.param("vllm", "qwen3_vl", "cpu", marks=VLLM)]
ENGINES += [pytest.param("vllm", kind, "cpu", marks=[VLLM, SLOW]) for kind in ("idefics3", "mistral3", "qwen2_5_vl")]


@pytest.mark.parametrize(("engine", "kind", "device"), ENGINES)
def test_an_engine_sees_what_the_learner_sees(seeing_folder, tmp_path, monkeypatch, engine, kind, device):
    monkeypatch.setattr(cache, "PIECE_TOKENS", 7)  # so that pieces and passes end within images
    monkeypatch.setattr(cache, "PREFILL_TOKENS", 20)
    own = frozen_for(folder := seeing_folder(kind), tags=TAGS)
    tokenizer, model = Tokenizer(own), {"image_processor": {}, "tags": TAGS, "dtype": "float32"}
    first, other = (context(tokenizer, "a" * 30, image, "b", TALL, "c") for image in (FIRST, LIKE_IT))
    stray = (*first, *tokenizer.encode(tokenizer.template.image_token), 5)  # as if it had been sampled
    with closing(Pair(engine, folder, own, tmp_path, device=device, **model)) as pair:
        pair.learn()
        pair.update()
        for prompts in ([first, other], [other + context(tokenizer, FIRST), stray]):  # the second finds a cache
            requests = [Request(prompt, (n,), 5, 0.5, episode=n) for n, prompt in enumerate(prompts * 2)]
            samples = pair.generate(*requests)
            rows = [as_sequence(sample, own.prompt_ids) for own, [sample] in zip(requests, samples, strict=True)]
            group = Group(GroupId(0, 0), 0, tuple(Episode((row,)) for row in rows))
            gap = pair.trainer.probe([from_table(to_table(group, own.fingerprint), own)], "it").max
            assert gap < (GAP if device == "cpu" else 10 * GAP)
        is_hybrid = kind.startswith("qwen3_5")  # whose state cannot be wound back
        assert is_hybrid or samples[0][0].prefilled < len(requests[0].prompt_ids)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all"])
def test_the_two_sides_agree_in_bf16(seeing_folder, tmp_path, lora, device):
    own = frozen_for(folder := seeing_folder("qwen3_vl"))
    with closing(
        Pair("torch", folder, own, tmp_path, device=device, image_processor={}, dtype="bfloat16", lora=lora)
    ) as pair:
        assert not pair.trainer.warnings, pair.trainer.warnings[0]
        pair.learn()
        pair.update()
        prompt = context(Tokenizer(own), FIRST, "b", TALL)
        [samples] = pair.generate(Request(prompt, tuple(range(8)), 8, 0.5))
        group = Group(GroupId(0, 0), 0, tuple(Episode((as_sequence(sample, prompt),)) for sample in samples))
        assert 0 < pair.trainer.probe([group], "it").mean < 0.05


def test_the_torch_engine_encodes_a_groups_image_once(seeing_folder, tmp_path):
    own = frozen_for(folder := seeing_folder("idefics3"))
    prompt = context(Tokenizer(own), FIRST, "what?")
    with closing(Pair("torch", folder, own, tmp_path, image_processor={})) as pair:
        calls = []
        pair.engine._model.get_encoder("image").register_forward_hook(lambda *_: calls.append(1))
        pair.generate(*(Request(prompt, (seed,), 3, 1) for seed in range(8)))
    assert len(calls) == 1


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all"])
@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
def test_a_merged_model_sees_as_the_learner_does_with_its_tower_unchanged(seeing_folder, tmp_path, kind, lora):
    folder, options = seeing_folder(kind), {"image_mean": [0.1, 0.2, 0.3]}
    trainer, tokenizer = learner(folder, train={"weight_decay": 0.5}, lora=lora, image_processor=options, tags=TAGS)
    rows = forking_rows(tokenizer)
    [batch] = pack([[WeightedEpisode(Episode((row,)), 1) for row in rows]], 1000)
    trainer.policy(batch)[0].sum().backward()
    trainer.optimizer.step(1)
    trainer.save(tmp_path / "saved")
    verbatim.merge(tmp_path / "saved", tmp_path / "merged", dtype="float32")

    merged, base = map(AutoModelForImageTextToText.from_pretrained, (tmp_path / "merged", folder))
    expected = torch.cat([own_logprobs(merged, row, trainer.tokenizer.id_count) for row in rows])
    torch.testing.assert_close(trainer.policy(batch)[0], expected, atol=GAP, rtol=0)
    towers = (model.get_encoder("image").state_dict() for model in (merged, base))
    torch.testing.assert_close(*towers, atol=0, rtol=0)
    assert freeze(ModelConfig(name=str(tmp_path / "merged"))) == trainer.tokenizer
    assert list(AutoImageProcessor.from_pretrained(tmp_path / "merged").image_mean) == options["image_mean"]
    if kind == "idefics3":  # the others' whole processors need torchvision
        text = AutoProcessor.from_pretrained(tmp_path / "merged").apply_chat_template(asking({"type": "image"}))
        assert text == "<|im_start|>user\n<image><|im_end|>\n"


def test_an_adapter_in_the_vision_tower_is_not_trained_on(seeing_folder, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(seeing_folder("qwen3_vl"))
    peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "qkv"])).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="adapts the vision tower, which does not train"):
        learner(tmp_path)


def test_an_adapter_that_trained_on_text_goes_on_with_images(seeing_folder, tmp_path):
    """Without images Qwen3.5 is loaded with no wrapper, and so its layers have other names."""
    config = make_config(seeing_folder("qwen3_5"), model={"tags": TAGS})
    earlier = new_trainer(config, freeze(config.model), "cpu", 256)
    for weight in filter(lambda weight: weight.requires_grad, earlier.policy.parameters()):
        weight.data.normal_(0, 0.05)
    earlier.save(tmp_path / "text")
    config = make_config(tmp_path / "text", model={"image_processor": {}})
    later = new_trainer(config, freeze(config.model), "cpu", 256)
    rows = [answered([1, earlier.tokenizer.tags[TAGS[2]], 3], [4, 5]), forking_rows(Tokenizer(later.tokenizer))[0]]
    text, pictured = (pack([[WeightedEpisode(Episode((row,)), 1)]], 1000)[0] for row in rows)
    torch.testing.assert_close(later.policy(text)[0], earlier.policy(text)[0], atol=GAP, rtol=0)
    expected = own_logprobs(later.policy.model, rows[1], later.tokenizer.id_count)
    torch.testing.assert_close(later.policy(pictured)[0], expected, atol=GAP, rtol=0)


def test_options_that_do_not_suit_the_tower_are_named(seeing_folder):
    trainer, tokenizer = learner(seeing_folder("idefics3"), image_processor={"image_seq_len": 3})
    [image] = answered(context(tokenizer, FIRST), [1]).images.values()
    with pytest.raises(RunError, match=r"makes 20 tokens .* gives 15\. The options in model\.image_processor"):
        VisionTower(trainer.policy.model).inputs(torch.tensor(image.ids), [(0, image, slice(None))])
