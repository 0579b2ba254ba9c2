"""The public Python API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.config import ModelConfig
from common.config_file import load_config
from common.errors import InputError, RunError, VerbatimError
from common.frozen import FILE_NAME, FrozenTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

__all__ = ["InputError", "RunError", "RunResult", "VerbatimError", "load_tokenizer", "train"]


@dataclass(frozen=True)
class RunResult:
    dir: Path
    checkpoint: Path  # the last one, which PEFT or transformers loads
    metrics: list[dict[str, Any]]  # one entry per step, as in metrics.jsonl
    evaluations: list[dict[str, Any]]  # as in eval.jsonl


def train(config: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> RunResult:
    """Trains with GRPO from a YAML file or a mapping of the same shape, or resumes the run in its `run.dir`.

    Raises `InputError` for a mistake in what was given, and `RunError` for a run that failed.
    """
    settings = load_config(config, overrides)
    from verbatim.launch import launch  # only now, so that a mistake in the config is reported at once

    folder = launch(settings, Path.cwd() if isinstance(config, Mapping) else Path(config).absolute().parent)
    return RunResult(folder.path, folder.last_checkpoint, folder.metrics(), folder.evaluations())


def load_tokenizer(source: str | Path, trust_remote_code: bool = False) -> "PreTrainedTokenizerFast":
    """The tokenizer that a run or a checkpoint was trained with, or the one that a model would be trained with."""
    from common.tokenizer import Tokenizer, freeze

    if (Path(source) / FILE_NAME).exists():
        return Tokenizer(FrozenTokenizer.read(Path(source))).transformers
    return Tokenizer(freeze(ModelConfig(name=str(source), trust_remote_code=trust_remote_code))).transformers
