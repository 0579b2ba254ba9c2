"""What `model.name` stands for: whole weights, an adapter and its base, or a run's last checkpoint."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.config import LoraConfig, ModelConfig
from common.errors import InputError
from common.files import MANIFEST
from common.model.downloads import Commits, commit_of, fetch
from common.model.manifest import Manifest
from common.store import RunStore
from common.tokenizer import frozen
from common.tokenizer.frozen import FrozenTokenizer
from common.urls import Url, local, location

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
# Not `.safetensors`, or vLLM would read it as part of the model.
OPTIMIZER_SUFFIX = ".state"


@dataclass(frozen=True)
class Source:
    """It is resolved once, and then holds on any node."""

    model: ModelConfig  # as given, but a run's folder is replaced by its last checkpoint, and a revision by its commit
    base: ModelConfig  # the whole weights
    adapter_config: dict[str, Any] = field(default_factory=dict)

    @property
    def is_adapter(self) -> bool:
        return self.model != self.base

    @property
    def adapter(self) -> Path | None:
        """Its folder on this node."""
        if not self.is_adapter:
            return None
        return (fetch(self.model, ADAPTER_FILE) or Path(self.model.name, ADAPTER_FILE)).parent

    @classmethod
    def of(cls, model: ModelConfig, commits: Commits | None = None) -> "Source":
        """`commits` are those that a run has settled on, and get any that it has not."""
        commits = {} if commits is None else commits
        model = _pinned(model, model.name, model.revision, commits)
        if model.image_processor is None and (stored := cls(model, model).frozen()) and stored.takes_images:
            model = model.model_copy(update={"image_processor": {}})
        if not (path := fetch(model, ADAPTER_CONFIG)):
            return cls(model, model)
        try:
            config = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{path}: cannot read the adapter's config: {error}") from None
        if not fetch(model, ADAPTER_FILE):
            raise InputError(f"{model.name} has no {ADAPTER_FILE}. A pickled adapter_model.bin is never loaded")
        if not model.quantization and (listing := fetch(model, MANIFEST)):
            with suppress(InputError):  # it is another program's, or `verify` will say what is wrong with it
                saved = Manifest.verified(listing.parent, lambda name: False)
                model = model.model_copy(update={"quantization": saved.quantization})
        name = model.base or config.get("base_model_name_or_path")
        if (
            not isinstance(name, str)
            or not name
            or ((name.startswith((".", "/")) or Url.parse(name)) and not location(name).is_dir())
        ):
            raise InputError(
                f"{model.name} is an adapter for {name!r}, which is not here. Say where that model is, with "
                "model.base in a config or --base for merge, audit, serve and chat"
            )
        name = str(Path(name).resolve()) if Path(name).is_dir() else name
        revision = config.get("revision") if model.base in (None, config.get("base_model_name_or_path")) else None
        base = _pinned(model, name, revision, commits).model_copy(update={"base": None})
        if fetch(base, ADAPTER_CONFIG):
            raise InputError(f"the base of {model.name}, {name}, is itself an adapter; `verbatim merge` it first")
        return cls(model, base, config)

    def frozen(self) -> FrozenTokenizer | None:
        """The tokenizer that came with the weights, if Verbatim made them."""
        path = fetch(self.model, frozen.FILE_NAME)
        return FrozenTokenizer.read(path.parent) if path else None

    def verify(self) -> str | None:
        """If this is one of our checkpoints: that it is whole, and that its adapter was trained on this base.

        Returns the base's digest if it had to take it, as that reads all the weights.
        """
        from common.model.weight_files import digest  # here, as it loads torch

        folder = location(self.model.name)
        if not ((folder / MANIFEST).exists() and (folder / frozen.FILE_NAME).exists()):
            return None
        saved = Manifest.verified(local(folder, _is_model_file), _is_model_file)
        if not self.is_adapter:
            return None
        if (base := digest(self.base)) != saved.base_model and not self._replaces_quantised_base():
            raise InputError(f"{folder} was trained on other weights than {self.base.name} has now")
        return base

    def served(self) -> "Source":
        """As it is: with its own adapter or none, and with no tags added."""
        return self._with(tags=[], lora=LoraConfig.model_validate({}) if self.is_adapter else None).continued()

    def taking_images(self) -> "Source":
        return self._with(image_processor=self.model.image_processor or {})

    def continued(self) -> "Source":
        """For a stage that starts here. That trains the adapter on, so it has no say in its shape."""
        if not self.is_adapter:
            return self
        lora, rank, alpha = self.model.lora, self.adapter_config.get("r"), self.adapter_config.get("lora_alpha")
        targets, experts = self.adapter_config.get("target_modules"), bool(self.adapter_config.get("target_parameters"))
        if self.adapter_config.get("peft_type") != "LORA" or not isinstance(rank, int):
            conflict = "is not LoRA"
        elif not lora:
            conflict = "is an adapter, but model.lora is null"
        elif "rank" in lora.model_fields_set and lora.rank != rank:
            conflict = f"has rank {rank}, but model.lora.rank is {lora.rank}"
        elif lora.alpha not in (None, alpha):
            conflict = f"has alpha {alpha}, but model.lora.alpha is {lora.alpha}"
        elif lora.targets and not (isinstance(targets, list) and _kinds(targets) == _kinds(lora.targets)):
            conflict = "adapts other layers than model.lora.targets"
        elif "experts" in lora.model_fields_set and lora.experts != experts:
            conflict = "differs from model.lora.experts"
        else:
            return self._with(lora=LoraConfig.model_construct(rank=rank, experts=experts))
        raise InputError(
            f"{self.model.name} {conflict}. Leave model.lora out to continue a LoRA adapter as it is, "
            f"or run `verbatim merge {self.model.name} OUT` and start from OUT"
        )

    def _replaces_quantised_base(self) -> bool:
        """The 16-bit model that a merge needs has other weights than the quantised one that was trained on."""
        name, revision = (self.adapter_config.get(key) for key in ("base_model_name_or_path", "revision"))
        if name == self.base.name:
            return False
        try:
            path = fetch(ModelConfig(name=str(name), revision=revision), "config.json")
        except InputError:  # it has been moved
            return False
        return bool(path and json.loads(path.read_bytes()).get("quantization_config"))

    def _with(self, **changes: object) -> "Source":
        return replace(self, model=self.model.model_copy(update=changes), base=self.base.model_copy(update=changes))


def _pinned(model: ModelConfig, name: str, revision: str | None, commits: Commits) -> ModelConfig:
    name = _last_checkpoint(name)
    return model.model_copy(update={"name": name, "revision": commit_of(name, revision, commits)})


def _last_checkpoint(name: str) -> str:
    if (store := RunStore(location(name))).is_unfinished:
        raise InputError(f"{name} is not a whole checkpoint, as it has no {MANIFEST}. Name its run, or another one")
    if not store.is_run:
        return name
    if not store.saved_step:
        raise InputError(f"{name} is a run that has no checkpoint yet; run its command again until it has")
    return str(store.checkpoint(store.saved_step))


def _is_model_file(name: str) -> bool:
    return not name.endswith(OPTIMIZER_SUFFIX)


def _kinds(layers: list[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in layers}
