"""A checkpoint's list of its files and their hashes."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from common.errors import DamagedError, InputError
from common.files import MANIFEST, sha256
from common.urls import Location

FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    step: int
    fingerprint: str
    base_model: str  # a digest of the weights that the run started from
    quantization: str | None = None  # of those weights, while it trained

    def with_hashes(self, shares: Iterable[Mapping[str, str]]) -> bytes:
        """Each rank has the hashes of the files that it wrote."""
        hashes = sorted(item for share in shares for item in share.items())
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return json.dumps({"format": FORMAT, **fields, "files": dict(hashes)}, indent=2).encode()

    @classmethod
    def verified(cls, folder: Location, is_checked: Callable[[str], bool]) -> "Manifest":
        """Checks the hashes of the files with these names."""
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if fields["format"] != FORMAT:
                raise InputError(f"{folder}: format {fields['format']} is newer than this release reads")
            for name, expected in fields["files"].items():
                if is_checked(name) and sha256(folder / name) != expected:
                    raise DamagedError(f"{folder / name} is damaged: its hash is not the one that was saved", folder)
            return cls(fields["step"], fields["fingerprint"], fields["base_model"], fields.get("quantization"))
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{folder} is damaged: {error}", folder) from None
        except OSError as error:  # which may pass
            raise InputError(f"cannot read {folder}: {error}") from None
