"""`GRPOTrainer`, with the arguments and the main methods of TRL's. See docs/migrating.md."""

import tempfile
import time
from collections.abc import Sequence, Sized
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import peft
import torch
import trl
import yaml
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback, TrainerState, set_seed
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.trainer_utils import TrainOutput

import verbatim
from common.config import ModelConfig, RunKind
from common.config.loading import load_config
from common.data.row_images import COLUMNS, is_media
from common.errors import InputError
from common.store import Record, RunStore
from common.urls import Url, local
from verbatim.trl import fields, models, settings
from verbatim.trl.events import Events, numbers

IN_THE_LEARNER = "on_pre_optimizer_step", "on_optimizer_step", "on_substep_end"


def _has_images(dataset: Any) -> bool:
    """The run would not use the script's processor, nor train an adapter in the vision tower."""
    row = dataset[0] if isinstance(dataset, Dataset | list) and len(dataset) else {}
    return isinstance(row, dict) and any(is_media(row.get(name)) for name in COLUMNS)


class GRPOTrainer:
    """`overrides` are Verbatim's own settings, such as `["train.ranks=8"]`, which go on top of the translation."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: peft.PeftConfig | None = None,
        tools: Sequence[Any] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        overrides: Sequence[str] = (),
    ) -> None:
        name = model if isinstance(model, str) else model.name_or_path
        self.args = args = args or trl.GRPOConfig(f"{Path(name).name}-GRPO", bf16=torch.cuda.is_available())
        options = dict(args.model_init_kwargs or {}) if isinstance(model, str) else {}
        for argument, is_given, remedy in (
            ("optimizers", any(optimizers), "the learner has its own AdamW, which GRPOConfig sets up"),
            ("an output_dir in object storage", Url.parse(args.output_dir), "name a folder, or use verbatim.train"),
            ("rollout_func", rollout_func, "use tools or environment_factory"),
            ("reward_processing_classes", reward_processing_classes, "save each in its reward model's folder"),
            ("peft_config for a PeftModel", peft_config and isinstance(model, peft.PeftModel), "leave it out"),
            ("a train_dataset without a length", not isinstance(train_dataset, Sized), "use Dataset.from_list"),
            ("a data set with images", _has_images(train_dataset), "use verbatim.train, which takes the same rows"),
        ):
            if is_given:
                raise InputError(f"GRPOTrainer: {argument} is not supported; {remedy}")
        fields.review(args, peft_config)
        in_options = options.pop("quantization_config", None)  # the run rounds the weights, and the object keeps them
        self._quantization = fields.quantization(quantization_config or in_options, isinstance(model, str), peft_config)
        self.train_dataset, self.eval_dataset, self._overrides = train_dataset, eval_dataset, overrides
        self._code = {
            "rewards": settings.rewards(reward_funcs, args),
            "tools": tools,
            "environment": environment_factory,
        }

        set_seed(args.seed)  # as in TRL, so that a new adapter starts from the same weights
        is_trusted = options.get("trust_remote_code", args.trust_remote_code or getattr(model, "_auto_class", None))
        self._origin = ModelConfig(
            name=name or "/", revision=options.get("revision"), trust_remote_code=bool(is_trusted)
        )
        if isinstance(model, str):
            model = models.read(self._origin, **{"dtype": options.pop("torch_dtype", "float32")} | options)
        self.model = peft.get_peft_model(model, peft_config) if peft_config else model
        tokenizer = getattr(processing_class, "tokenizer", processing_class)  # a processor holds one
        self.processing_class = tokenizer or models.read(self._origin, AutoTokenizer)
        handler = CallbackHandler([DefaultFlowCallback, *(callbacks or [])], None, self.processing_class, None, None)
        self.callback_handler, self._events = handler, Events(args, settings.Pace(args, len(train_dataset)), handler)
        self.add_callback, self.remove_callback = handler.add_callback, handler.remove_callback
        self._events.fire("on_init_end")

    def __init_subclass__(cls) -> None:
        for name in (n for n in vars(cls) if callable(getattr(trl.GRPOTrainer, n, 0)) and not hasattr(GRPOTrainer, n)):
            raise InputError(f"{cls.__name__}.{name} would never be called; use train.loss, or a callback")

    @property
    def state(self) -> TrainerState:
        return self._events.state

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Afterwards `model` has the trained weights, or after a failure the last that were saved."""
        args, model, started = self.args, self.model, time.perf_counter()
        for kind in map(type, self.callback_handler.callbacks):
            for event in (name for name in IN_THE_LEARNER if getattr(kind, name) is not getattr(TrainerCallback, name)):
                raise InputError(f"{kind.__name__}.{event} would never be called; use on_step_end")
        config, pace = self._config(self.eval_dataset if args.eval_strategy != "no" or args.eval_on_start else None)
        store, earlier, done = self._place(resume_from_checkpoint)
        events = self._events = Events(args, pace, self.callback_handler)
        events.begin(store, earlier, done)
        if done:
            config["model"] |= models.as_resumed(model, self.processing_class, earlier.settings()["model"])
            models.load_checkpoint(model, local(earlier.checkpoint(done)))  # so that another shape is refused now
        else:
            config["model"] |= models.as_files(model, self.processing_class, self._origin, Path(f"{store.path}.inputs"))
        config["run"] |= {"dir": store.path, "fork": None if store == earlier else earlier.checkpoint(done)}
        try:
            steps = self._run("train", config | {"callbacks": [events.after_step]}).metrics
        finally:
            chosen = store.best if args.load_best_model_at_end else store.checkpoint(store.saved_step)
            if chosen and store.saved_step:
                models.load_checkpoint(model, local(chosen))
        events.catch_up()
        summary = {"train_runtime": time.perf_counter() - started, "train_loss": fmean(s["loss"] for s in steps)}
        events.log(summary)
        events.fire("on_train_end")
        return TrainOutput(self.state.global_step, summary["train_loss"], summary)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Record:
        """Samples and scores with the weights that `model` has now."""
        config, _ = self._config(self.eval_dataset if eval_dataset is None else eval_dataset, is_needed=True)
        (output := Path(self.args.output_dir).resolve()).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output) as folder:  # where every node can read it
            config["model"] |= models.as_files(self.model, self.processing_class, self._origin, Path(folder))
            summary = self._run("eval", config | {"run": config["run"] | {"dir": output}}).models[0]
        self._events.log(figures := {f"{metric_key_prefix}_{name}": x for name, x in numbers(summary).items()})
        self._events.fire("on_evaluate", metrics=figures)
        return figures

    def save_model(self, output_dir: str | Path | None = None) -> None:
        for part in (self.model, self.processing_class):
            part.save_pretrained(str(output_dir or self.args.output_dir))

    def _config(self, held_out: Any, is_needed: bool = False) -> tuple[Record, settings.Pace]:
        """It is made for each call, as the script may have changed the arguments or the model since the last."""
        args, pace = self.args, settings.Pace(self.args, len(self.train_dataset))
        fields.review(args, getattr(self.model, "active_peft_config", None))
        if isinstance(held_out, dict) or (held_out is None and (is_needed or args.eval_strategy != "no")):
            raise InputError("eval_dataset must be one data set, for evaluate() and for an eval_strategy")
        dtype = "auto" if args.bf16 or self.model.dtype == torch.bfloat16 else "float32"
        model = {"dtype": dtype, "template_options": args.chat_template_kwargs or {}}
        model |= {"trust_remote_code": self._origin.trust_remote_code, "quantization": self._quantization}
        data = {"train": self.train_dataset, "eval": held_out, "shuffle": bool(args.shuffle_dataset)}
        return {"model": model, "data": data, **self._code, **settings.translate(args, pace)}, pace

    def _place(self, resume: str | Path | bool | None) -> tuple[RunStore, RunStore, int]:
        """The run to train in, the run that it goes on from, and that one's step. No run is ever overwritten."""
        output = Path(self.args.output_dir).resolve()
        new = RunStore(next(run for number in count(1) if not (run := output / f"run-{number:03d}").exists()))
        if resume is True:
            resume = max((run for run in output.glob("run-*") if RunStore(run).saved_step), default=output)
        try:
            origin = new.origin(Path(resume)) if resume else None
        except InputError:
            raise InputError(f"resume_from_checkpoint: {resume} has no checkpoint that Verbatim saved") from None
        if not origin:
            return new, new, 0
        is_in_place = origin.step == origin.parent.saved_step and origin.parent.path.parent == output
        return origin.parent if is_in_place else new, origin.parent, origin.step

    def _run(self, kind: RunKind, config: Record) -> Any:
        shown = load_config(config, self._overrides, kind).model_dump(mode="json", exclude_defaults=True)
        print(f"In Verbatim's terms, without its defaults:\n{yaml.safe_dump(shown, sort_keys=False)}", flush=True)
        # The run needs the GPUs whole, and a callback must not take the object's weights for the trained ones.
        device, model, self.model = self.model.device, self.model.to("cpu"), None
        torch.cuda.empty_cache()
        try:
            return (verbatim.train if kind == "train" else verbatim.evaluate)(config, self._overrides)
        finally:
            self.model = model.to(device)
