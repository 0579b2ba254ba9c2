"""How a run prompted and sampled its model. A merged folder has no config, so it keeps this in a file."""

from typing import Literal, Self

from pydantic import BaseModel

from common.chat.template import RenderError
from common.config import History, RolloutConfig
from common.errors import InputError
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from common.urls import Location

FILE_NAME = "serving_defaults.json"
QUESTION = {"role": "user", "content": "Question"}


class Defaults(BaseModel):
    format: Literal[1] = 1
    systems: list[str] = []  # each that a task had. It is empty text for a task that had none
    history: History = "buffer"
    stop: list[str] = []
    temperature: float = 1
    top_p: float = 1
    top_k: int | None = None
    max_length: int | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    has_plain_prompts: bool = False
    has_agent: bool = False

    @classmethod
    def of(cls, folder: Location, tokenizer: Tokenizer) -> Self | None:
        """None unless the folder was merged from a run, or is a checkpoint in one."""
        try:
            if (folder / FILE_NAME).exists():
                return cls.model_validate_json((folder / FILE_NAME).read_bytes())
            if not (settings := RunStore(folder).settings()):
                return None
            model, rollout, episode = (settings.get(name, {}) for name in ("model", "rollout", "episode"))
            sampling = {name: rollout[name] for name in ("stop", "temperature", "top_p", "top_k") if name in rollout}
            sampling["top_k"] = RolloutConfig.model_validate(sampling).kept_tokens
            tasks = (settings.get("tasks") or {"": settings}).values()
            return cls(
                **sampling,
                systems=sorted({task.get("data", {}).get("system") or "" for task in tasks}),
                history=episode.get("history", "buffer"),
                max_length=episode.get("max_tokens"),
                dtype=model.get("dtype", "auto"),
                has_agent=any(own.get("agent") for own in (settings, *tasks)),
                has_plain_prompts=_has_plain_prompts(RunStore(folder.parent.parent), tokenizer),
            )
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{folder}: its run's config.yaml or its {FILE_NAME} is damaged: {error!r:.300}") from None

    def unwritten_systems(self, tokenizer: Tokenizer) -> tuple[str, ...]:
        """The system prompts that the template does not write by itself, for a chat that has none."""
        render = tokenizer.template.render
        chats = {system: [{"role": "system", "content": system}, QUESTION] for system in self.systems if system}
        try:
            return tuple(system for system, chat in chats.items() if render(chat) != render([QUESTION]))
        except RenderError:
            return tuple(chats)


def _has_plain_prompts(run: RunStore, tokenizer: Tokenizer) -> bool:
    """Whether the last step had a sequence with none of the template's own tokens. The config alone does not tell."""
    try:
        written = tokenizer.encode(tokenizer.template.render([QUESTION]))
        rows = [row for step in run.archive_steps()[-1:] for row in run.read_archive(step)["token_ids"]]
    except (RenderError, InputError):
        return False
    marks = (tokenizer.added.keys() & written) - {*tokenizer.start_ids, *tokenizer.stop_ids}
    return bool(marks) and any(marks.isdisjoint(row.as_py()) for row in rows)
