"""The frozen tokenizer as opaque bytes with a fingerprint. This is all that the learner knows of it."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from common.errors import FingerprintError, InputError
from common.urls import Location

FORMAT = 1
FILE_NAME = "frozen_tokenizer.json"


@dataclass(frozen=True)
class FrozenTokenizer:
    data: bytes = field(repr=False)
    fingerprint: str

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(data, hashlib.sha256(data).hexdigest())

    @classmethod
    def read(cls, folder: Location) -> Self:
        path = folder / FILE_NAME
        try:
            frozen = cls.of(path.read_bytes())
            version = frozen.fields()["format"]
            if version == FORMAT and (missing := {"backend", "tags", "other_rows"} - frozen.fields().keys()):
                raise ValueError(f"it has no field {min(missing)}")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: cannot read the frozen tokenizer: {error}") from None
        if version != FORMAT:
            raise InputError(f"{path}: format {version} is newer than this release reads; upgrade verbatim-rl")
        return frozen

    def fields(self) -> dict[str, Any]:
        return json.loads(self.data)

    @cached_property
    def id_count(self) -> int:
        return self.fields()["id_count"]

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(self.fields()["stop_ids"])

    @cached_property
    def tags(self) -> dict[str, int]:
        """Each tag's ID."""
        return self.fields()["tags"]

    @cached_property
    def takes_images(self) -> bool:
        return "image_processor" in self.fields()

    @cached_property
    def row_ids(self) -> list[int]:
        """The tokens whose rows train beside an adapter: the tags, and any others that a foreign adapter has."""
        return sorted({*self.tags.values(), *self.fields()["other_rows"]})

    @property
    def rows_needed(self) -> int:
        return max(self.row_ids, default=-1) + 1

    def portable_template(self) -> str | dict[str, str] | None:
        """Other programs do not know the options that the model was trained with, so they become its defaults."""
        fields = self.fields()
        defaults = "".join(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
            for name, value in fields["template_options"].items()
            if name.isidentifier()
        )
        if isinstance(template := fields["chat_template"], dict):
            return {name: defaults + text for name, text in template.items()}
        return template and defaults + template

    def files(self) -> dict[str, bytes]:
        """The frozen bytes, and the same tokenizer in the files that transformers and vLLM read."""
        fields = self.fields()
        template: Any = self.portable_template()
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild parts of the backend
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "chat_template": template,
            "response_template": fields.get("response_template"),
            **fields["special_tokens"],
        }
        texts = {"tokenizer.json": fields["backend"], "tokenizer_config.json": json.dumps(settings, indent=2)}
        if self.takes_images:
            processor = fields["image_processor"]["settings"]
            texts["processor_config.json"] = json.dumps(processor, indent=2)
            texts["preprocessor_config.json"] = json.dumps(processor["image_processor"], indent=2)
            if isinstance(template, str):  # a processor does not read its tokenizer's
                texts["chat_template.jinja"] = template
        return {FILE_NAME: self.data} | {name: text.encode() for name, text in texts.items()}

    def verify(self) -> None:
        self.require(hashlib.sha256(self.data).hexdigest(), "this process's copy of the tokenizer")

    def require(self, fingerprint: str, what: str) -> None:
        if fingerprint != self.fingerprint:
            raise FingerprintError(
                f"{what} has the tokenizer fingerprint {fingerprint[:16]}, but this run's is {self.fingerprint[:16]}"
            )

    def require_same(self, other: "FrozenTokenizer", what: str) -> None:
        """Like `require`, for when the other's bytes are at hand and can show what differs."""
        try:
            self.require(other.fingerprint, what)
        except FingerprintError as error:
            raise FingerprintError(f"{error}; they differ in {', '.join(self.differences(other))}") from None

    def differences(self, other: "FrozenTokenizer") -> list[str]:
        ours, theirs = (_parts(frozen.fields()) for frozen in (self, other))
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)] or ["their serialisation"]


def _parts(fields: dict[str, Any]) -> dict[str, Any]:
    backend = json.loads(fields.pop("backend"))
    backend["vocabulary"] = backend.pop("model")
    return backend | {name: value for name, value in fields.items() if name not in ("parent", "new_tags")}
