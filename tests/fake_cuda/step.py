"""One step of the learner on one micro-batch, for the config that is its argument. It prints what it saw as JSON."""

import json
import sys
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from common.config import Config
from common.groups import GroupId
from common.model import attention
from common.model.hub import read_model_config
from common.model.nf4 import quantise
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Episode, Group
from learner.model.policy import Policy
from learner.model.sharding import Ranks, whole
from tests.fake_cuda.device import fake_gpu
from tests.tiny import make_row, new_trainer

SAMPLES = 3


class Unanimous(Ranks):
    """The other ranks do not exist, so they are taken to say what this one does."""

    def gather(self, value):
        return [value] * self.count

    def scatter(self, parts):
        return parts[0]


def random_model(settings, dtype, device, max_length, **_):
    with torch.device("cuda"):  # FSDP2 could not move a fake parameter there
        model = AutoModelForCausalLM.from_config(read_model_config(settings), dtype=dtype).eval()
    if settings.quantization:  # as on a shared GPU
        quantise(model, device, keeps_4_bits=True, offloads=True)
    return model


def adopt_layouts_unchecked(policy, prefix):
    """Tensors without values cannot be compared, and the passes that try to would take as long as the step."""
    policy.model.set_attn_implementation(attention.NAME)


def full_group(slot, tokens):
    """A prompt and its samples, equally long, that fill a micro-batch."""
    length = tokens // (1 + SAMPLES)
    rows = [make_row([slot] * length, [index] * length) for index in range(SAMPLES)]
    return Group(GroupId(1, slot), slot, tuple(Episode((row,), index**2) for index, row in enumerate(rows)))


def main():
    config = Config.model_validate_json(sys.argv[1])
    ranks, budget, lengths = config.train.ranks, config.train.micro_batch_tokens, []
    fields = {"id_count": read_model_config(config.model).vocab_size - 64, "tags": {}, "other_rows": [], "new_tags": {}}
    frozen = FrozenTokenizer.of(json.dumps(fields).encode())
    with (
        patch("learner.model.trainable.load_model", random_model),  # the model's folder has only its config
        patch("learner.model.trainable.is_stored_in_bf16", return_value=True),
        patch("learner.trainer.digest", return_value=""),
        patch.object(Policy, "_compare_with_own_forward", adopt_layouts_unchecked),
        fake_gpu(ranks) as meter,
    ):
        trainer = new_trainer(config, frozen, "cuda", budget, ranks=Unanimous(0, ranks))
        trainer.policy.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].input_ids.size))
        seen = {"micro_batches": lengths, "at_rest": meter.now}
        seen["peak"] = meter.peak_of(lambda: trainer.step([full_group(slot, budget) for slot in range(ranks)]))
        if config.train.offload_optimizer:
            before, moments = meter.now, trainer.optimizer.state()
            seen["added_by_listing_moments"] = meter.now - before
            seen["moments_gathered_on"] = sorted({whole(tensor).device.type for tensor in moments.values()})
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
