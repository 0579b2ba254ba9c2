"""What must stay the same within a run, so that a resume never continues another one."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from common.config import Config, DataSource, ModelConfig, RunKind
from common.errors import InputError
from common.files import sha256, write_atomically
from common.model.source import ADAPTER_FILE, Source
from common.run_layout import MARKER, start_path

FORMAT = 1

# These say where, how fast and how long a run trains, but not what it learns, so a resume may change them.
# Each is a whole name, and frees all that is under it.
FREE_SETTINGS = (
    *("scoring", "eval", "guard", "resources", "metrics"),
    *("data.eval", "episode.timeout_s", "episode.max_reward"),
    *("run.dir", "run.checkpoint_every", "run.timeout_s", "run.keep_checkpoints", "run.max_restarts"),
    *("model.base", "model.dtype", "model.trust_remote_code"),
    *("rollout.engine", "rollout.actors", "rollout.max_sequences", "rollout.cache_gb"),
    *("rollout.tensor_parallel", "rollout.weight_transfer", "rollout.vllm"),
    *("teacher.base", "teacher.dtype", "teacher.trust_remote_code", "teacher.engine", "teacher.actors"),
    *("teacher.tensor_parallel", "teacher.max_tokens", "teacher.cache_gb", "teacher.vllm"),
    *("train.steps", "train.ranks", "train.max_staleness", "train.micro_batch_tokens"),
    *("train.gradient_checkpointing", "train.fused_kernels", "train.offload_optimizer"),
)

Identity = dict[str, Any]  # values by dotted name


def write_marker(config: Config, command: RunKind) -> None:
    marker = {"format": FORMAT, "identity": _identity(config, command)}
    write_atomically(config.run.dir / MARKER, json.dumps(marker, indent=2).encode())


def require_same_run(config: Config, command: RunKind) -> None:
    path = config.run.dir
    try:
        marker = json.loads((path / MARKER).read_bytes())
        if marker["format"] != FORMAT:
            raise InputError(f"{path}: format {marker['format']} is newer than this release reads")
        before = _comparable(dict(marker["identity"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / MARKER} is damaged: {error}") from None
    now = _comparable(_identity(config, command))
    before |= dict(_later_defaults(config, before, now))
    changed = [key for key in before | now if key not in before or key not in now or before[key] != now[key]]
    if Path(config.model.name) == start_path(path):  # the run's own copy of what it started from
        changed = [key for key in changed if not _is_under(key, "model.name", "model.revision", "model.lora")]
    if changed:
        lines = "".join(f"\n  {key}: was {_shown(before, key)}, is now {_shown(now, key)}" for key in changed)
        own = f"verbatim {before.get('command')} {path / 'config.yaml'}"
        if str(before.get("model.name")).startswith("adapter "):  # the earlier stage may have moved on, or be gone
            own += f" model.name={start_path(path)}"
        raise InputError(
            f"run.dir: {path} holds a run with other settings.{lines}\n"
            f"Choose another run.dir, or resume with the run's own: {own}"
        )


def _comparable(identity: Identity) -> Identity:
    """Each reward's settings get names of their own, such as `rewards.0.weight`. A stored one may be free by now."""
    rewards = dict(enumerate(identity.get("rewards", [])))
    return {key: value for key, value in flattened(identity | {"rewards": rewards}) if not _is_free(key)}


def _later_defaults(section: BaseModel, before: Identity, now: Identity, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A setting that was added after the run began had, in effect, its default."""
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        if key in before or not _has(now, key):
            continue
        if not _has(before, key):
            if not field.is_required():
                default = to_jsonable_python(field.get_default(call_default_factory=True))
                yield from (item for item in flattened({key: default}) if not _is_free(item[0]))
        elif isinstance(value, BaseModel):
            yield from _later_defaults(value, before, now, f"{key}.")
        elif key == "rewards":
            for index, reward in enumerate(value):
                yield from _later_defaults(reward, before, now, f"{key}.{index}.")


def _is_under(key: str, *names: str) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _is_free(key: str) -> bool:
    return _is_under(key, *FREE_SETTINGS)


def _has(identity: Identity, name: str) -> bool:
    return any(_is_under(key, name) for key in identity)


def _shown(identity: Identity, key: str) -> str:
    if key in identity:
        return repr(identity[key])
    return "set" if _has(identity, key) else "not set"


def _identity(config: Config, command: RunKind) -> Identity:
    """It has no paths, since each submitted job unpacks to a new one."""
    unused = {"rewards", "rollout"} if command == "sft" else set()
    values = config.model_dump(mode="json", exclude=unused if config.teacher else unused | {"teacher", "distill"})
    values["data"]["train"] = _content(config.data.train)
    if config.model.lora:
        values["model"]["lora"]["alpha"] = config.model.lora.effective_alpha
    values["model"] |= _without_paths(config.model)
    if config.teacher:
        values["teacher"] |= _without_paths(config.teacher.model)
        if (folder := Path(config.teacher.name)).is_absolute() and not Source.of(config.teacher.model).adapter:
            values["teacher"]["name"] = f"weights {_sampled_hash(folder)[:16]}"
    values["tools"] = [Path(tool).name for tool in config.tools]
    values["environment"] = [f"{name}={Path(factory).name}" for name, factory in config.environments.items()]
    for reward in values.get("rewards", []):
        reward["function"] = Path(reward["function"]).name
        del reward["max"]
    return {"command": command} | {key: value for key, value in flattened(values) if not _is_free(key)}


def _content(source: DataSource) -> str:
    hashes = [sha256(Path(name)) for name in source.files]
    whole = hashlib.sha256("".join(hashes).encode()).hexdigest() if len(hashes) > 1 else "".join(hashes)
    return f"content {whole[:16]}" if whole else str(source)


def _sampled_hash(folder: Path) -> str:
    """Of a model's weights. To read all of a large teacher's would take minutes."""
    found = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for part in range(256):
                file.seek(path.stat().st_size * part // 256)
                found.update(file.read(4096))
    return found.hexdigest()


def _without_paths(model: ModelConfig) -> dict[str, str | None]:
    templates = {"chat_template": model.chat_template, "response_template": model.response_template}
    values = {name: f"content {sha256(path)[:16]}" if path else None for name, path in templates.items()}
    if adapter := Source.of(model).adapter:
        values["name"] = f"adapter {sha256(adapter / ADAPTER_FILE)[:16]}"
    elif Path(model.name).is_absolute():  # the learner compares its weights themselves
        values["name"] = Path(model.name).name
    return values


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
