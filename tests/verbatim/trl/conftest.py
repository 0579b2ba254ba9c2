import pytest
from datasets import Dataset

import verbatim
from common.config.loading import load_config
from verbatim.trl import GRPOConfig, GRPOTrainer

ROWS = Dataset.from_dict({"prompt": [f"hello {number}" for number in range(12)]})


def low_ids(completion_ids, **kwargs):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture
def make(model_folder, tmp_path):
    """A trainer. Keywords that are not the trainer's own go to its config."""

    def make(model=None, trainer=GRPOTrainer, **given):
        own = {name: given.pop(name) for name in list(given) if name not in GRPOConfig.__dataclass_fields__}
        args = GRPOConfig(**{"output_dir": str(tmp_path / "out"), "use_cpu": True, "bf16": False} | given)
        own = {"reward_funcs": low_ids, "train_dataset": ROWS} | own
        return trainer(str(model_folder(spare=0)) if model is None else model, args=args, **own)

    return make


@pytest.fixture
def config_of(monkeypatch):
    """The config that a trainer's `train` would run."""

    class Reached(Exception):
        pass

    def stop(*arguments):
        raise Reached(load_config(*arguments))

    def config_of(trainer):
        with monkeypatch.context() as patch, pytest.raises(Reached) as reached:
            patch.setitem(vars(verbatim), "train", stop)
            trainer.train()
        return reached.value.args[0]

    return config_of
