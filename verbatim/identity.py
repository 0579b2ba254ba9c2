"""What must stay the same within a run, so that a resume never continues another one, and what a fork may change."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from common.config import Config, DataSource, McpServerConfig, Role, RunKind, TaskConfig
from common.data.examples import content_hash
from common.errors import InputError
from common.files import is_whole, sha256
from common.model.manifest import Manifest
from common.model.source import ADAPTER_FILE, Source
from common.store import Origin, RunStore
from common.urls import is_within, local, location
from verbatim.inputs import Inputs

# These say where, how fast and how long a run trains, but not what it learns, so a resume may change them.
# Each is a whole name, and frees all that is under it.
FREE_SETTINGS = (
    *("scoring", "eval", "guard", "resources", "metrics", "callbacks", "run.fork"),
    *("rewards.max_concurrency", "rewards.retries", "rewards.backoff_s"),
    *("rewards.options.base_url", "rewards.options.api_key_env", "rewards.options.device"),
    *(
        "data.eval",
        "data.skip_lines",
        "data.fetch_images",
        "episode.timeout_s",
        "episode.workers",
        "episode.max_reward",
    ),
    *("agent.cwd", "agent.max_concurrency", "agent.host", "agent.max_body_mb"),
    *("run.dir", "run.checkpoint_every", "run.timeout_s", "run.keep_checkpoints", "run.max_restarts"),
    *("run.checkpoint_every_s", "run.lock_timeout_s", "run.save_buffer_gb", "rollout.min_actors"),
    *("model.base", "model.dtype", "model.trust_remote_code"),
    *("rollout.engine", "rollout.actors", "rollout.max_sequences", "rollout.cache_gb"),
    *("rollout.tensor_parallel", "rollout.weight_transfer", "rollout.vllm"),
    *("teacher.base", "teacher.dtype", "teacher.trust_remote_code", "teacher.engine", "teacher.actors"),
    *("teacher.tensor_parallel", "teacher.max_tokens", "teacher.cache_gb", "teacher.vllm"),
    *("train.routing_replay", "train.steps", "train.ranks", "train.max_staleness", "train.micro_batch_tokens"),
    *("train.gradient_checkpointing", "train.fused_kernels", "train.offload_optimizer", "train.streaming"),
)
# A fork may change any setting but these, on which a checkpoint and the run's tokenizers depend.
FIXED_IN_A_FORK = (
    *("command", "model", "teacher.name", "teacher.revision"),
    *("teacher.chat_template", "teacher.template_options", "teacher.response_template"),
)
# These decide which prompts a step has, and those what a held-out sample scores.
ORDER_SETTINGS = "data.train", "data.shuffle", "weight", "position", "train.groups_per_step", "run.seed"
SCORE_SETTINGS = "rewards", "tools", "environment", "agent", "episode", "teacher", "rollout.stop", "tasks"

OF_A_TASK = re.compile(r"^tasks\.[^.]+\.")
Identity = dict[str, Any]  # values by dotted name


@contextmanager
def claimed(inputs: Inputs) -> Iterator[int]:
    """Takes the folder for this run, and yields the step to resume after. It changes nothing that the run has kept."""
    resumed_step(inputs)  # before the lock is made, and again once it is held
    with (store := inputs.store).locked(inputs.config.run.lock_timeout_s):
        resumed_step(inputs)
        store.prune()  # before anything is written, as unfinished checkpoints may be what filled the disk
        if not store.has_begun:
            store.write_identity(_of_inputs(inputs))
            if origin := store.origin(inputs.config.run.fork):
                _fork(inputs.config, origin)
        elif inputs.commits != (stored := store.identity()).get("commits", {}):  # such as that of new held-out data
            store.write_identity(stored | {"commits": inputs.commits})
        yield store.saved_step


def resumed_step(inputs: Inputs) -> int:
    """It raises if the folder is not this run's to use."""
    (store := inputs.store).require_usable()
    if not store.saved_step and is_within(location(name := inputs.config.model.name), store.path):
        raise InputError(f"model.name: {name} is inside run.dir; each stage needs a folder of its own")
    origin = store.origin(fork := inputs.config.run.fork)
    places = (origin.parent.path, origin.parent.checkpoint(origin.step)) if origin else ()
    if fork and (not origin or (fork.exists() and fork.resolve() not in places)):  # the parent may be gone by now
        raise InputError(
            f"run.dir: {store.path} holds a run that was not forked from {fork}. "
            "Choose a new run.dir for the fork, or add run.fork=null to resume this run"
        )
    if store.has_begun:
        require_same_run(inputs.config, _of_inputs(inputs))
    elif origin:  # a fork that has trained nothing yet may still change its settings
        _require_forkable(inputs, origin)
    return store.saved_step or (origin.step if origin else 0)


def require_same_run(config: Config, identity: Identity) -> None:
    store = RunStore(config.run.dir)
    if changes := _changes(config, before := store.identity(), identity, store):
        lines = "".join(f"\n  {line}" for line in changes.values())
        own = f"verbatim {before.get('command')} {store.settings_file}"
        if str(before.get("model.name")).startswith("adapter "):  # the earlier stage may have moved on, or be gone
            own += f" model.name={store.start}"
        raise InputError(
            f"run.dir: {store.path} holds a run with other settings.{lines}\n"
            f"Choose another run.dir, or resume with the run's own: {own}"
        )


def describe_fork(config: Config) -> Iterator[str]:
    """Lines for the console, if the run is a fork."""
    if origin := (store := RunStore(config.run.dir)).origin():
        changes = _changes(config, origin.identity, store.identity(), store, origin.parent)
        yield f"forked    from {origin.run} after step {origin.step}" + ("" if changes else ", with the same settings")
        yield from (f"changed   {line}" for line in changes.values())
        if keys := [key for key in changes if _is_under(OF_A_TASK.sub("", key), *ORDER_SETTINGS)]:
            yield f"data      with another {' and '.join(keys)}, the prompts do not go on from where that run was"


def _require_forkable(inputs: Inputs, origin: Origin) -> None:
    config, store = inputs.config, inputs.store
    holder = store if store.saved_step else origin.parent
    changes = _changes(config, origin.identity, _of_inputs(inputs), store, origin.parent)
    remembered = ["data", "tasks"] if config.train.remember_difficulty and holder.difficulty() else []  # by row number
    if lines := "".join(f"\n  {changes[key]}" for key in changes if _is_under(key, *FIXED_IN_A_FORK, *remembered)):
        remedy = f"Keep the settings of {origin.run}, or leave run.fork out and start a new stage from its weights"
        if "model.name" in changes and is_whole(holder.start):
            remedy += f". If the model that it started from has moved on or is gone, add model.name={holder.start}"
        raise InputError(f"run.fork: a fork cannot change these settings.{lines}\n{remedy}")
    if config.train.kl_coef and inputs.kind != "sft" and not is_whole(holder.start):
        raise InputError(
            f"train.kl_coef: {origin.run} did not keep the weights that it started from, so its fork has no reference "
            "for a KL term. Set train.kl_coef=0, or leave run.fork out and start a new stage from its weights"
        )


def _fork(config: Config, origin: Origin) -> None:
    if not (store := RunStore(config.run.dir)).saved_step:
        Manifest.verified(origin.parent.checkpoint(origin.step), lambda name: True)
        store.fork(origin, config.model_dump(mode="json"))
    if any(_is_under(key, *SCORE_SETTINGS) for key in _changes(config, origin.identity, store.identity())):
        store.mark_evaluations_as_parents()


def _changes(config: Config, stored: Identity, identity: Identity, *runs: RunStore) -> dict[str, str]:
    """A line for each setting that differs. A run's own copy of what it started from counts as that model."""
    before, now = _comparable(stored), _comparable(identity)
    before |= dict(_later_defaults(config, before, now))
    for name, task in ({f"tasks.{name}.": task for name, task in config.tasks.items()} | {"": config}).items():
        if task.data and before.get(key := f"{name}data.train") == str(task.data.train):
            before[key] = now[key]  # an earlier release stored only the name of a data set on the hub
    changed = [key for key in before | now if key not in before or key not in now or before[key] != now[key]]
    if location(config.model.name) in [run.start for run in runs]:
        changed = [key for key in changed if not _is_under(key, "model.name", "model.revision", "model.lora")]
    return {key: f"{key}: was {_shown(before, key)}, is now {_shown(now, key)}" for key in changed}


def _comparable(identity: Identity) -> Identity:
    """Each reward's settings get names of their own, such as `rewards.0.weight`. A stored one may be free by now."""
    rewards = dict(enumerate(identity.get("rewards", [])))
    return {key: value for key, value in flattened(identity | {"rewards": rewards, "commits": {}}) if not _is_free(key)}


def _later_defaults(
    section: BaseModel, before: Identity, now: Identity, prefix: str = ""
) -> Iterator[tuple[str, object]]:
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
        elif name in ("rewards", "tasks"):
            for index, part in value.items() if name == "tasks" else enumerate(value):
                yield from _later_defaults(part, before, now, f"{key}.{index}.")


def _is_under(key: str, *names: str) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _is_free(key: str) -> bool:
    key = OF_A_TASK.sub("", key)  # a task's settings are as free as the run's
    return _is_under(re.sub(r"^rewards\.\d+", "rewards", key), *FREE_SETTINGS)


def _has(identity: Identity, name: str) -> bool:
    return any(_is_under(key, name) for key in identity)


def _shown(identity: Identity, key: str) -> str:
    if key in identity:
        return repr(identity[key])
    return "set" if _has(identity, key) else "not set"


def identity_of(config: Config, kind: RunKind, models: Mapping[Role, Source]) -> Identity:
    """It has no paths, since each submitted job unpacks to a new one."""
    unused = {"rewards", "rollout"} if kind == "sft" else set()
    values = config.model_dump(mode="json", exclude=unused if config.teacher else unused | {"teacher", "distill"})
    _name_by_content(config, values)
    for name, task in config.tasks.items():
        _name_by_content(task, own := values["tasks"][name])
        own |= {"rewards": dict(enumerate(own["rewards"])), "position": list(config.tasks).index(name)}
    if config.model.lora:
        values["model"]["lora"]["alpha"] = config.model.lora.effective_alpha
    if config.model.image_processor == {}:  # which would leave no key
        values["model"]["image_processor"] = "the model's own"
    values["model"] |= _without_paths(models["student"])
    if config.teacher:
        values["teacher"] |= _without_paths(models["teacher"])
        if (folder := Path(config.teacher.name)).is_absolute() and not models["teacher"].is_adapter:
            values["teacher"]["name"] = f"weights {_sampled_hash(folder)[:16]}"
    values["train"] |= {key: Path(values["train"][key]).name for key in ("loss", "advantage")}
    return {"command": kind} | {key: value for key, value in flattened(values) if not _is_free(key)}


def _of_inputs(inputs: Inputs) -> Identity:
    """A data set on the hub is known by its rows. The commits are not compared: they say what a resume loads."""
    identity = identity_of(inputs.config, inputs.kind, inputs.models) | {"commits": inputs.commits}
    for name, task in inputs.config.all_tasks.items():
        if (source := task.data.train).dataset and not source.is_in_memory:
            key = f"tasks.{name}.data.train" if name else "data.train"
            identity[key] = f"rows {content_hash(row for row in inputs.train if row.task == name)}"
    rows = () if inputs.config.model.image_processor is None else inputs.train
    if digests := "".join(image.digest for row in rows for image in row.images):
        identity["data.images"] = f"content {hashlib.sha256(digests.encode()).hexdigest()[:16]}"
    return identity


def _name_by_content(task: Config | TaskConfig, values: dict[str, Any]) -> None:
    if task.data:
        values["data"]["train"] = _content(task.data.train)
    values["tools"] = [Path(tool).name if isinstance(tool, str) else _server(tool) for tool in task.tools]
    values["environment"] = [f"{name}={Path(factory).name}" for name, factory in task.environments.items()]
    if task.agent and task.agent.function:
        values["agent"]["function"] = Path(task.agent.function).name
    if task.agent and task.agent.command:
        values["agent"]["command"] = _command(task.agent.command)
    for reward in values.get("rewards", []):
        reward["function"] = Path(reward["function"]).name
        del reward["max"]


def _server(server: McpServerConfig) -> dict[str, object]:
    """Its address, its folder and its variables say only where it runs."""
    return {"command": _command(server.command or []), "only": server.only}


def _command(words: list[str]) -> list[str]:
    return [Path(word).name if word.startswith("/") else word for word in words]


def _content(source: DataSource) -> str:
    hashes = [sha256(local(name)) for name in source.files]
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


def _without_paths(source: Source) -> dict[str, str | None]:
    model = source.model
    templates = {"chat_template": model.chat_template, "response_template": model.response_template}
    values = {name: f"content {sha256(path)[:16]}" if path else None for name, path in templates.items()}
    if adapter := source.adapter:
        values["name"] = f"adapter {sha256(adapter / ADAPTER_FILE)[:16]}"
    elif location(model.name).is_absolute():  # the learner compares its weights themselves
        values["name"] = Path(model.name).name
    return values


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
