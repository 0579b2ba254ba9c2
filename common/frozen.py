"""The frozen tokenizer as opaque bytes with a fingerprint. This is all that the learner knows of it."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from common.errors import FingerprintError, InputError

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
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            frozen = cls.of(path.read_bytes())
            version = frozen.fields()["format"]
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
    return backend | fields
