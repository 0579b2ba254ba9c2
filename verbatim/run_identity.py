"""What must stay the same within a run, so that a resume never continues another one."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.config import Command, Config, DataSource, ModelConfig
from common.errors import InputError
from common.files import sha256, write_atomically
from common.run_layout import MARKER, start_path
from common.source import ADAPTER_FILE, Source

FORMAT = 1

# These say where, how fast and how long a run trains, but not what it learns, so a resume may change them.
FREE_SETTINGS = (
    *("scoring.", "eval.", "guard.", "resources.", "metrics.", "rollout.vllm"),
    *("run.dir", "run.checkpoint_every", "run.timeout_s", "episode.timeout_s", "episode.max_reward", "data.eval"),
    *("run.keep_checkpoints", "run.max_restarts"),
    *("model.base", "model.dtype", "model.trust_remote_code"),
    *("rollout.engine", "rollout.actors", "rollout.max_sequences", "rollout.cache_gb"),
    *(
        "rollout.tensor_parallel",
        "rollout.weight_transfer",
        "train.ranks",
        "train.max_staleness",
        "train.fused_kernels",
    ),
    *("teacher.base", "teacher.dtype", "teacher.trust_remote_code", "teacher.engine", "teacher.actors"),
    *("teacher.tensor_parallel", "teacher.max_tokens", "teacher.cache_gb", "teacher.vllm"),
    *("train.steps", "train.micro_batch_tokens", "train.gradient_checkpointing"),
)


def write_marker(config: Config, command: Command) -> None:
    marker = {"format": FORMAT, "identity": _identity(config, command)}
    write_atomically(config.run.dir / MARKER, json.dumps(marker, indent=2).encode())


def require_same_run(config: Config, command: Command) -> None:
    path = config.run.dir
    try:
        marker = json.loads((path / MARKER).read_bytes())
        if marker["format"] != FORMAT:
            raise InputError(f"{path}: format {marker['format']} is newer than this release reads")
        before = dict(marker["identity"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / MARKER} is damaged: {error}") from None
    now = _identity(config, command)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    if Path(config.model.name) == start_path(path):  # the run's own copy of what it started from
        changed = [key for key in changed if not key.startswith(("model.name", "model.revision", "model.lora"))]
    if changed:
        lines = "".join(f"\n  {key}: was {before.get(key)!r}, is now {now.get(key)!r}" for key in changed)
        own = f"verbatim {before.get('command')} {path / 'config.yaml'}"
        if str(before.get("model.name")).startswith("adapter "):  # the earlier stage may have moved on, or be gone
            own += f" model.name={start_path(path)}"
        raise InputError(
            f"run.dir: {path} holds a run with other settings.{lines}\n"
            f"Choose another run.dir, or resume with the run's own: {own}"
        )


def _identity(config: Config, command: Command) -> dict[str, Any]:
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
    return {"command": command} | {key: value for key, value in flattened(values) if not key.startswith(FREE_SETTINGS)}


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
