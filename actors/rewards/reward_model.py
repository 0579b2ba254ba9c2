"""The built-in reward that scores with a local sequence classifier."""

import re
from typing import Any, Literal

from actors.rewards.builtin import answered
from common.config import ModelConfig, Section, Text
from common.data.examples import Prompt
from common.errors import InputError


class RewardModel(Section):
    model: Text
    revision: Text | None = None
    trust_remote_code: bool = False
    device: Literal["cpu", "cuda"] = "cpu"
    label: Text | None = None

    def load(self) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer  # here, as the driver needs neither

        from common.model.downloads import name_here
        from common.model.hub import reading
        from common.model.weight_files import fetched

        files = ModelConfig(name=self.model, revision=self.revision, trust_remote_code=self.trust_remote_code)
        fetched(files)
        name = name_here(files)
        with reading(files) as options:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name, **options)
            self._model, report = AutoModelForSequenceClassification.from_pretrained(
                name, device_map=self.device, use_safetensors=True, output_loading_info=True, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.model} has no weights for {missing[0]}; name a trained sequence classifier")
        self._labels = [label for _, label in sorted(self._model.config.id2label.items())]
        if self.label not in (self._labels if len(self._labels) > 1 else [None]):
            raise InputError(f"{self.model} has the outputs {self._labels}; set options.label if it has several")
        self._model.requires_grad_(False)
        special = [re.escape(token.content) for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(special) or "(?!)")

    def __call__(self, prompts: list[Prompt], completions: list[Prompt], prompt_tails: list[str]) -> list[float]:
        return list(map(self._score, prompts, completions, prompt_tails))

    def _score(self, prompt: Prompt, completion: Prompt, tail: str) -> float:
        tokenizer, config = self._tokenizer, self._model.config.get_text_config()
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        said = answered(completion, tail) or [{"role": "assistant", "content": ""}]
        # A space keeps the model's text from becoming one of the classifier's control tokens.
        said = [m | {"content": self._special.sub(lambda s: f"{s[0][0]} {s[0][1:]}", m["content"])} for m in said]
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template([*asked, *said], return_dict=True, return_tensors="pt")
        else:
            pair = ("\n".join(message.get("content") or "" for message in part) for part in (asked, said))
            inputs = tokenizer(*pair, return_tensors="pt")
        most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", tokenizer.model_max_length))
        if inputs["input_ids"].shape[1] > most:
            raise ValueError(f"the prompt and the answer are longer than the reward model's {most} tokens")
        logits = self._model(**inputs.to(self.device)).logits[0].float()
        return float(logits.softmax(0)[self._labels.index(self.label)] if self.label else logits[0])
