"""The public Python API. Each function raises `InputError` for a mistake in what it was given, `RunError` if it fails.

What a function needs is imported once its arguments have been checked, so that a mistake is reported at once.
"""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.config import DataConfig, DataSource, ModelConfig, RunKind
from common.config.loading import could_be_on_hub, folder_of, load_config
from common.data.places import resolved
from common.errors import InputError
from common.model.source import Source
from common.store import Record, RunStore
from common.tokenizer.frozen import FILE_NAME, FrozenTokenizer
from common.urls import Location, Url, expanded, location

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from common.chat.prefixes import PrefixReport
    from common.tokenizer.alignment import Alignment
    from verbatim.commands.audit.report import AuditResult
    from verbatim.commands.doctor.findings import DoctorResult, Finding
    from verbatim.commands.eval.comparison import EvalResult
    from verbatim.commands.merge import MergeResult
    from verbatim.commands.serving.model import ServedModel
    from verbatim.commands.viewing.archive import Viewed
    from verbatim.commands.viewing.export import ExportResult

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Settings = str | Path | Mapping[str, Any]  # a YAML file, or a mapping of the same shape


@dataclass(frozen=True)
class RunResult:
    dir: Location
    checkpoint: Location  # the last one, which PEFT or transformers loads
    metrics: list[Record]  # one entry per step, as in metrics.jsonl
    evaluations: list[Record]  # as in eval.jsonl
    best: Location | None = None  # the checkpoint that did best by eval.best


def train(config: Settings, overrides: Sequence[str] = ()) -> RunResult:
    """Trains with GRPO, or resumes the run in the config's `run.dir`."""
    return _run(config, overrides, "train")


def sft(config: Settings, overrides: Sequence[str] = ()) -> RunResult:
    """Trains on written answers, or resumes the run in the config's `run.dir`."""
    return _run(config, overrides, "sft")


def distill(config: Settings, overrides: Sequence[str] = ()) -> RunResult:
    """Trains on the teacher's scores of the student's own samples, or resumes the run in the config's `run.dir`."""
    return _run(config, overrides, "distill")


def evaluate(config: Settings, overrides: Sequence[str] = ()) -> "EvalResult":
    """Samples and scores `data.eval` with each of `eval.models`."""
    settings = load_config(config, overrides, "eval")
    from verbatim.commands.eval.comparison import compare

    return compare(settings, folder_of(config))


def compare(*evaluations: str | Path) -> list[Record]:
    """Prints and returns the figures of stored evaluations, each named as RUN@STEP or as EVAL_FOLDER@MODEL_NUMBER."""
    from verbatim.commands.eval import stored

    return stored.compare(list(map(str, evaluations)))


def check(config: Settings, overrides: Sequence[str] = (), prompts: int = 3) -> None:
    """Prints what a run would do, and tries it on so many prompts. With 0, no weights are loaded."""
    settings = load_config(config, overrides, None)
    from verbatim.commands.check import report as checking

    checking.check(settings, folder_of(config), prompts)


def doctor(
    *, engine: str = "auto", timeout_s: float = 300, on_finding: "Callable[[Finding], object] | None" = None
) -> "DoctorResult":
    """Tries this machine's devices, kernels and engine on a random model. A fault is in the result, not raised."""
    _require_engine(engine)
    if not timeout_s > 0:
        raise InputError(f"the timeout must be above 0 seconds, not {timeout_s}")
    from verbatim.commands.doctor.examination import examine

    return examine(engine, timeout_s, on_finding)


def merge(
    run: str | Path,
    out: str | Path,
    *,
    dtype: str = "float32",
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> "MergeResult":
    """Writes a run, a checkpoint or an adapter as a folder that plain transformers and vLLM load."""
    model = _model(run, base, trust_remote_code)
    from verbatim.commands import merge as merging

    return merging.merge(model, _output(out), dtype)


def serve(
    run: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    system: str | None = None,
    max_length: int | None = None,
    engine: str = "auto",
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Answers OpenAI's and Anthropic's clients with a trained model, until Ctrl-C or SIGTERM."""
    if not (host and 0 <= port <= 65535):
        raise InputError(f"cannot listen on {host}:{port}; give a host, and a port from 0 to 65535")
    model = _served(_model(run, base, trust_remote_code), engine, system, max_length)
    from verbatim.commands.serving import fronts

    fronts.serve(model, str(run), host, port, api_key or os.environ.get("VERBATIM_API_KEY"))


def chat(
    run: str | Path,
    *,
    temperature: float | None = None,
    max_tokens: int | None = None,
    system: str | None = None,
    max_length: int | None = None,
    engine: str = "auto",
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Prints a trained model's answer to each line of standard input, as one conversation."""
    if not (0 <= (temperature or 0) <= 2 and (max_tokens is None or max_tokens > 0)):
        raise InputError("the temperature must be from 0 to 2, and --max-tokens above 0")
    model = _served(_model(run, base, trust_remote_code), engine, system, max_length)
    from verbatim.commands.serving import fronts

    fronts.chat(model, {} if temperature is None else {"temperature": temperature}, max_tokens)


def audit(
    model: str | Path,
    *,
    tags: Sequence[str] = (),
    data: str | Path | None = None,
    chat: bool = False,
    system: str | None = None,
    max_rows: int = 64,
    drift: bool = False,
    max_tokens: int = 64,
    temperature: float = 1.0,
    against: str | Path | None = None,
    code: str | Path | None = None,
    template: str | Path | None = None,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> "AuditResult":
    """Looks for what breaks tags in any model or adapter. A fault is in the result, and is not raised."""
    settings = _model(model, base, trust_remote_code).model_copy(update={"chat_template": template and Path(template)})
    other = _model(against).name if against else None
    from common.data.examples import read_examples

    if not (chat or system):  # a run knows how its own rows were read
        stored = RunStore(location(settings.name)).settings()
        sections = [task.get("data") or {} for task in (stored.get("tasks") or {"": stored}).values()]
        (chat, system), *others = {(bool(own.get("chat")), own.get("system")) for own in sections}
        if others and data:
            raise InputError("this run's tasks read their prompts in different ways; give --chat or --system")
    if drift and not (data and max_tokens > 0 and temperature > 0):
        raise InputError("drift is measured on your prompts: give --data FILE, and a temperature and limit above 0")
    rows = []
    if data:
        try:
            source = resolved(DataSource(files=[str(data)]), lambda name: expanded(name).absolute(), "train")
        except ValueError as error:
            raise InputError(f"--data: {error}") from None
        options = DataConfig(train=source, chat=chat, system=system or None)
        rows = read_examples(source, options, with_answers=None if drift else True)[:max_rows]
        if pictured := next((row for row in rows if row.images), None):
            raise InputError(f"{pictured.place}: this row has an image, and an audit takes rows of text alone")
    from verbatim.commands.audit.drift import Sampling
    from verbatim.commands.audit.model import audit

    sampling = Sampling(max_tokens, temperature) if drift else None
    return audit(settings, tags, rows, other, Path(code) if code else None, sampling)


def init(folder: str | Path = ".", model: str = STARTER_MODEL) -> Path:
    """Writes a project that trains as it is, and returns its config. It overwrites nothing."""
    from verbatim.commands import init as starter

    starter.write(folder := _output(folder), _model(model).name)
    return folder / "config.yaml"


def inspect(
    run: str | Path,
    *,
    step: int | str | None = None,
    group: str | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    flat: bool | None = None,
    unscored: bool = False,
    drifted: bool = False,
    held_out: bool = False,
    limit: int = 4,
) -> list["Viewed"]:
    """The first episodes that match, token by token. Without a step or a range such as "5:10", the newest go first."""
    from verbatim.commands.viewing.archive import Archive, Filter
    from verbatim.commands.viewing.terminal import choose

    wanted = Filter(group, min_reward, max_reward, flat, unscored, drifted)
    return choose(Archive(location(run), held_out), step, wanted, limit)


def export(
    run: str | Path,
    out: str | Path,
    *,
    step: int | str | None = None,
    min_reward: float | None = None,
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    keep: Sequence[str] = (),
) -> "ExportResult":
    """Writes the episodes whose rewards, by name, are within the bounds as rows for `sft`. It overwrites nothing."""
    from verbatim.commands.viewing.export import Selection, write

    return write(location(run), _output(out), Selection(step, min_reward, at_least or {}, at_most or {}, keep))


def report(*runs: str | Path, out: str | Path = "report.html", tokens: int = 300_000) -> Path:
    """Writes one page with the runs' curves, and about so many tokens of their episodes."""
    from verbatim.commands.viewing import page

    page.write([location(run) for run in runs], out := _output(out), tokens)
    return out


def verify_prefix_preserving(tokenizer: Any, **template_options: Any) -> "PrefixReport":
    """Whether a transformers tokenizer's chat template leaves earlier IDs as they were when turns are added."""
    from common.chat.prefixes import verify
    from common.chat.template import Template
    from common.tokenizer.freezing import date_parts

    tokenizer = copy(getattr(tokenizer, "tokenizer", tokenizer))  # a processor holds one
    if not hasattr(tokenizer, "apply_chat_template"):
        raise InputError(f"expected a tokenizer, not {tokenizer!r:.80}; verbatim.load_tokenizer(name) gives one")
    tokenizer.chat_template = template_options.pop("chat_template", tokenizer.chat_template)
    return verify(Template(tokenizer, date_parts(), template_options))


def align(student_tokenizer: Any, student_ids: Sequence[int], teacher_tokenizer: Any) -> "Alignment":
    """Spells the student's IDs in the teacher's, and pairs the smallest runs of each that cover the same bytes.

    The tokenizers are those of transformers or of `tokenizers`. The first call with a pair reads their vocabularies.
    """
    from common.tokenizer.alignment import aligner_of

    try:
        ids = list(map(operator.index, student_ids.tolist() if hasattr(student_ids, "tolist") else student_ids))
    except TypeError:
        raise InputError(f"student_ids must be one sequence of integers, not {student_ids!r:.80}") from None
    return aligner_of(student_tokenizer, teacher_tokenizer).align_text(ids)


def load_tokenizer(source: str | Path, trust_remote_code: bool = False) -> "PreTrainedTokenizerFast":
    """The tokenizer that a run or a checkpoint was trained with, or the one that a model would be trained with."""
    from common.tokenizer.freezing import freeze
    from common.tokenizer.tokenizer import Tokenizer

    if ((folder := location(source)) / FILE_NAME).exists():
        return Tokenizer(FrozenTokenizer.read(folder)).transformers
    return Tokenizer(freeze(Source.of(_model(source, None, trust_remote_code)))).transformers


def _run(config: Settings, overrides: Sequence[str], kind: RunKind) -> RunResult:
    settings = load_config(config, overrides, kind)
    from verbatim.commands.train import launch
    from verbatim.inputs import read_inputs

    launch(inputs := read_inputs(settings, folder_of(config), kind))
    store = inputs.store
    return RunResult(store.path, store.checkpoint(store.saved_step), store.metrics(), store.evaluations(), store.best)


def _served(model: ModelConfig, engine: str, system: str | None, max_length: int | None) -> "ServedModel":
    _require_engine(engine)
    if max_length is not None and max_length < 2:
        raise InputError(f"--max-length must be at least 2, not {max_length}")
    source = Source.of(model).served()
    from verbatim.commands.serving.model import ServedModel

    return ServedModel(source, engine, system, max_length)


def _require_engine(engine: str) -> None:
    if engine not in ("auto", "vllm", "torch"):
        raise InputError(f"the engine must be auto, vllm or torch, not {engine!r}")


def _output(name: str | Path) -> Path:
    if isinstance(place := location(name), Url):
        raise InputError(f"{place}: this command writes only to a local path; copy the result from there")
    return place


def _model(name: str | Path, base: str | Path | None = None, trust_remote_code: bool = False) -> ModelConfig:
    def locate(name: str | Path) -> str:
        if name and (path := location(name)).is_dir():
            return str(path.resolve())
        if not name or not could_be_on_hub(str(name)):
            raise InputError(f"there is no folder {str(name)!r}")
        return str(name)

    return ModelConfig(name=locate(name), base=locate(base) if base else None, trust_remote_code=trust_remote_code)
