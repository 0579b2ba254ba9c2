"""An engine in this process, and the dialogue that answers one request to it."""

import asyncio
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from actors.agents.dialogue import Dialogue
from actors.agents.protocols import Ask, Refusal, Reply, message
from actors.agents.tree import Node, Tree
from actors.engines import EngineSettings, Request, Sample
from actors.engines.serving import EngineActor
from actors.rollout.recorder import Recorder, stop_watch
from common.chat.parsing import Parser
from common.chat.parts import images_of
from common.chat.template import Message, RenderError
from common.config import RolloutConfig
from common.data.examples import Example
from common.errors import InputError, LostError
from common.groups import derive_seed
from common.hardware import Hardware
from common.model.hub import read_model_config
from common.model.source import Source
from common.tokenizer.freezing import freeze
from common.tokenizer.tokenizer import Tokenizer
from common.urls import location
from verbatim.commands.serving.defaults import QUESTION, Defaults
from verbatim.monitoring.console import Console

MAX_LENGTH = 8192  # unless the user or the run says
TURNS_KEPT = 2048
TURNS_FOR_AN_IMAGE = 8  # as its pixels are kept too
COLDEST = 0.01  # vLLM samples at no lower temperature


class Sampling(BaseModel, strict=True):
    temperature: float = Field(ge=0, le=2)
    top_p: float = Field(gt=0, le=1)
    top_k: NonNegativeInt | None
    seed: int = Field(default_factory=lambda: secrets.randbits(64))


class RecentTree(Tree):
    """It forgets the conversations that have gone longest without a turn."""

    def __init__(self) -> None:
        super().__init__()
        self._turns: dict[Node, int] = {}  # by root

    def add(self, node: Node) -> None:
        super().add(node)
        weight = 1 + TURNS_FOR_AN_IMAGE * len(images_of(node.messages))
        while node.parent:
            node = node.parent
        self._turns[node] = self._turns.pop(node, 0) + weight
        while sum(self._turns.values()) > TURNS_KEPT:
            del self._turns[next(iter(self._turns))]
        self.roots = list(self._turns)


class ServedModel(EngineActor):
    def __init__(self, source: Source, engine: str, system: str | None, max_length: int | None) -> None:
        """It loads no weights until `start`."""
        self.console, self.source, self.tree = Console(), source, RecentTree()
        self._tokenizer = tokenizer = Tokenizer(freeze(source))
        known = Defaults.of(location(source.model.name), tokenizer)
        self.defaults = defaults = known or Defaults()
        if system is None and defaults.systems[1:]:
            choices = ", ".join(f"{own!r:.60}" for own in defaults.systems)
            raise InputError(f"this run's tasks have different system prompts ({choices}); give one with --system")
        self.system = "".join(defaults.systems) if system is None else system
        try:
            tokenizer.template.render([message("system", self.system), QUESTION] if self.system else [QUESTION])
        except RenderError as error:
            raise InputError(f"{source.model.name} cannot be given a chat: {error}") from None
        if not known and system is None:
            self.console.warn("this model is not in a run's folder, so its system prompt is not known; see --system")
        if defaults.has_plain_prompts:
            self.console.warn("this run trained on plain text prompts, but here they go through the chat template")

        context = getattr(read_model_config(source.base).get_text_config(), "max_position_embeddings", None)
        if max_length and context and max_length > context:
            raise InputError(f"--max-length is {max_length}, but the model's context holds {context} tokens")
        length = min(filter(None, [context, max_length or defaults.max_length or MAX_LENGTH]))
        base = source.base.model_copy(update={"dtype": defaults.dtype})
        self._settings = EngineSettings.of(
            base, RolloutConfig.model_validate({"engine": engine}), tokenizer.frozen, length
        )
        self._parser, self._has_started = Parser(tokenizer), asyncio.Event()
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # outside Ray it would fork, which breaks CUDA
        gpu = Hardware("cuda", gpu_share=1) if torch.cuda.is_available() else None
        super().__init__(gpu or Hardware("cpu", torch.get_num_threads()), 1, f"serve-{secrets.token_hex(8)}")

    async def start(self) -> None:
        self.console.doing(f"loading {self.source.model.name}")
        name = await self._start_engine(self._settings, self._tokenizer.frozen, self.source)
        self._has_started.set()
        facts = f"{name} engine, context of {self._settings.max_length} tokens, system prompt {self.system!r:.200}"
        self.console.say(facts, "dim")

    def dialogue(self) -> "ServedDialogue":
        example, length = Example(0, "the request", [], {}), self._settings.max_length
        sample = partial(self.sample, Sampling(**vars(self.defaults)))
        recorder = Recorder(example, self._tokenizer, (), sample, self.defaults.history, length)
        return ServedDialogue(recorder, self._parser, TURNS_KEPT, self.tree, model=self)

    async def sample(self, own: Sampling, context: Sequence[int], turn: int, room: int, stop: Sequence[str]) -> Sample:
        watch, seeds = stop_watch(self._tokenizer, [*self.defaults.stop, *stop]), (derive_seed(own.seed, turn),)
        temperature = own.temperature if own.temperature >= COLDEST else 0
        top_k = min(own.top_k or 0, self._settings.id_count) or None
        # As one episode, so that the torch engine keeps the last context, and no slot for each conversation.
        request = Request(tuple(context), seeds, room, temperature, watch, top_p=own.top_p, top_k=top_k, episode=0)
        await self._has_started.wait()
        return (await self._engine.generate(request))[0]

    async def until_dead(self) -> None:
        assert self._watch
        await self._watch
        raise LostError("the engine died; if it said why, that is above")

    async def _end_with_the_engine(self) -> None:
        await self._engine.until_dead()  # and no more, as this process may be the user's


@dataclass(kw_only=True)
class ServedDialogue(Dialogue):
    """Nothing trains on it, so the request may say how to sample."""

    model: ServedModel

    async def answer(self, ask: Ask) -> list[Reply]:
        try:
            sampling = Sampling.model_validate(vars(self.model.defaults) | ask.options)
        except ValidationError as error:
            raise Refusal(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}") from None
        self.recorder.sample, self.recorder.sampling = partial(self.model.sample, sampling), vars(sampling)
        ids = (call["id"] for own in self._whole_history(ask) for call in own.get("tool_calls", ()))
        self.calls = max((int(own[4:]) + 1 for own in ids if re.fullmatch("call[0-9]{5}", own)), default=0)
        try:
            replies = await super().answer(ask)
        except Exception as error:
            if not isinstance(error, Refusal):
                self.model.console.warn(f"sampling failed: {error!r:.300}")
            raise
        for topic, text in self.notices.items():
            self.model.console.once(topic, text)
        return replies

    def _prompt_size(self, history: Sequence[Message]) -> int:
        """Unless an agent wrote them, a run's prompts were rows of its data."""
        opening = takewhile(lambda own: own["role"] in ("system", "developer", "user"), history)
        return 0 if self.model.defaults.has_agent else len(list(opening))

    def _whole_history(self, ask: Ask) -> list[Message]:
        messages, system = super()._whole_history(ask), self.model.system
        has_own = messages[0]["role"] in ("system", "developer")
        return [message("system", system), *messages] if system and not has_own else messages
