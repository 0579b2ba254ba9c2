"""Makes rows of prompts, with or without written answers, from records in TRL's and verl's shapes."""

import gc
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from common.chat.parts import images_of
from common.config import DataConfig, DataSource
from common.config.objects import spelt
from common.data.chats import SPELT, Reader, check_losses, check_messages, literal, unspelt
from common.data.records import Record, read_records
from common.data.row_images import COLUMNS, RowImages, is_media
from common.errors import InputError
from common.images import ImageFile, converted
from common.urls import local, location

MAX_COLUMNS = 1000
# The columns that mean something here, and so are found in any letter case.
KNOWN = "prompt", "messages", "conversations", "completion", "text", "answer", "tools", "environment"
OTHER_MEDIA = "video", "videos", "audio", "audios"
UNSEEN = {
    "system": "it must be text, beside a chat that has no other system message. A string prompt needs data.chat: true",
    "system_prompt": "write data.columns: {system: system_prompt}",
    "instruction": "write data.columns: {prompt: instruction}",
    "input": "join it to the prompt, as it follows only a prompt that is mapped from 'instruction'",
    "context": "join it to the prompt",
    "functions": "name the tools in the config, or in SFT put their schemas in a column 'tools'",
    "history": "put the earlier turns into the prompt's messages",
    "tools": "name the tools in the config",
    **dict.fromkeys(COLUMNS, 'if it names an image, give a message the part {"type": "image"}'),
}

Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Example:
    id: int  # counts the data's rows from 0
    place: str  # the file and line, for messages
    prompt: Prompt
    columns: dict[str, Any]  # all but the prompt; every row has the same keys
    completion: Prompt | None = None  # for SFT: the text, or the messages, that follow the prompt
    tools: Sequence[dict[str, Any]] = ()  # the schemas that the prompt offers
    environment: str = ""  # which of several
    task: str = ""  # of a mixture
    privileged: str = ""  # what only a teacher sees

    @property
    def answer(self) -> str | None:
        """That column as text, for people."""
        value = self.columns.get("answer")
        return None if value is None else str(value)[:2000].encode(errors="replace").decode()

    @property
    def images(self) -> list[ImageFile]:
        return images_of(self.prompt) + images_of(self.completion)

    def for_measuring(self) -> "Example":
        """With only the size of each image."""
        if not self.images:
            return self
        prompt, completion = converted([self.prompt, self.completion], partial(replace, source=None))
        return replace(self, prompt=prompt, completion=completion, columns={})

    def for_teacher(self) -> "Example":
        if not self.privileged:
            return self
        if isinstance(self.prompt, str):
            return replace(self, prompt=f"{self.privileged}\n{self.prompt}")
        first, *rest = self.prompt
        if first["role"] not in ("system", "developer"):
            return replace(self, prompt=[{"role": "system", "content": self.privileged}, *self.prompt])
        return replace(self, prompt=[first | {"content": f"{first['content']}\n\n{self.privileged}"}, *rest])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A frozen dataclass's own way takes several times as long, and start-up sends every row to an actor."""
        return Example, attrgetter(*self.__slots__)(self)


def content_hash(rows: Iterable[Example], start: bytes = b"") -> str:
    found = hashlib.sha256(start)
    for row in rows:
        found.update(json.dumps([row.prompt, row.completion, row.columns], default=spelt, skipkeys=True).encode())
    return found.hexdigest()[:16]


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector would go through all the rows again and again as they pile up."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def read_examples(
    source: DataSource, config: DataConfig, with_answers: bool | None = False, given: Sequence[dict[str, Any]] = ()
) -> list[Example]:
    """With `with_answers` None, answers are read if the data has them. `given` are the rows of a source in memory."""
    own = [theirs.lower() for ours, theirs in config.columns.items() if ours in KNOWN[:5]]
    headings = [*own, *KNOWN[:5], *(name.lower() for name in config.columns.values())]
    in_memory = ((f"{source}, row {number}", row) for number, row in enumerate(given, 1))
    if not (records := list(in_memory if source.is_in_memory else read_records(source, config, headings))):
        raise InputError(f"{source}: there are no rows")
    names = _names(records)
    mapped = {ours: _path(ours, theirs, names, source) for ours, theirs in config.columns.items()}
    known = names.keys() | mapped.keys()
    if with_answers is None:
        with_answers = not known.isdisjoint(KNOWN[1:4])
    if (shape := _shape(known, set(mapped), with_answers)) is None:
        missing = "completion" if with_answers and "prompt" in known else "prompt"
        shapes = "A row with an answer has 'messages', 'text', or 'prompt' and 'completion'. " if with_answers else ""
        raise _no_column(missing, missing, names, source, shapes)

    rows, doubled = [], {name: written for name, written in names.items() if len(written) > 1}
    media = [name for name in names if name.lower() in OTHER_MEDIA]
    pictured = [name for name in mapped if name in COLUMNS] or [name for name in names if name.lower() in COLUMNS]
    paths = [mapped.get(name, [name]) for name in pictured]
    cells = (_at({path[0]: own.get(way)}, path) for path in paths for way in names[path[0]] for _, own in records)
    has_images = any(map(is_media, cells))
    read_image = partial(_read_image, {str(local(name)): name for name in source.files}, config.fetch_images)
    # Alpaca's format divides a prompt between two columns.
    lowered = {name.lower(): name for name in names if [name] not in mapped.values()}
    rest = lowered.get("input") if config.columns.get("prompt", "").lower() == "instruction" else None
    systems = sorted((name for name in known if name.lower() == "system"), reverse=True)  # lower case first
    for index, (place, record) in enumerate(records):
        columns = {name: record.get(written[0]) for name, written in names.items()}
        for name, written in doubled.items():
            columns[name] = next((record[other] for other in written if other in record), None)
        for name in media:
            if is_media(columns[name]):
                raise InputError(f"{place}: the model would never see this row's {name!r}; it takes text and images")
        columns |= {ours: _at(columns, path) for ours, path in mapped.items()}
        if rest and isinstance(columns["prompt"], str) and columns[rest] not in (None, ""):
            columns["prompt"] += f"\n{columns[rest]}"
        system = next(filter(None, map(columns.get, systems)), None)
        images = RowImages(columns, pictured, has_images, partial(read_image, place))
        rows.append(row := _row(index, place, columns, shape, system, config, with_answers, images))
        try:
            images.place_rest([own for part in (row.prompt, row.completion) if isinstance(part, list) for own in part])
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        records[index] = place, {}  # so that the rows take the records' memory
    for ours, (first, *keys) in mapped.items():
        if keys and ours != shape and all(row.columns[ours] is None for row in rows):
            raise InputError(
                f"{source}: no row has {config.columns[ours]!r}; the first one's {first!r} is "
                f"{rows[0].columns.get(first)!r:.200}"
            )
    return rows


def _names(records: Iterable[Record]) -> dict[str, list[str]]:
    """Each column's name, with the ways in which it is written. Two that no row has together are one."""
    layouts: dict[tuple[str, ...], None] = {}
    written: dict[str, Any] = {}
    for place, record in records:
        written.update(record)
        layouts[tuple(record)] = None
        if len(written) > MAX_COLUMNS:
            raise InputError(f"{place}: the data has more than {MAX_COLUMNS} columns by this row")
    alike: dict[str, list[str]] = {}
    for name in sorted(written, key=lambda name: name not in KNOWN):
        alike.setdefault(name.strip().lower(), []).append(name)
    names: dict[str, list[str]] = {}
    for plain, ways in alike.items():
        is_one = plain in KNOWN or (len(ways) > 1 and all(len(set(ways) & set(own)) < 2 for own in layouts))
        names |= {plain: ways} if is_one else {name: [name] for name in ways}
    return names


def _read_image(files: dict[str, str], may_fetch: bool, place: str, value: object) -> ImageFile:
    """A relative path starts at the row's own file. `files` are by the names that they have in a place."""
    file = files.get(place.rpartition(", row ")[0]) or files.get(place.rpartition(":")[0])
    return ImageFile.of(value, location(file).parent if file else Path.cwd(), may_fetch)


def _path(ours: str, theirs: str, names: dict[str, list[str]], source: DataSource) -> list[str]:
    """A column, and then the keys that lead into it, as in reward_model.ground_truth."""
    for first, *rest in ([theirs], theirs.split(".")):
        for name in names:
            if name == first or (name.lower() == first.lower() and first not in names):
                return [name, *rest]
    raise _no_column(ours, theirs, names, source)


def _at(columns: dict[str, Any], path: list[str]) -> Any:
    value = columns[path[0]]
    for key in path[1:]:
        value = fields.get(key) if isinstance(fields := literal(value), dict) else None
    return value


def _no_column(ours: str, theirs: str, names: Iterable[str], source: DataSource, advice: str = "") -> InputError:
    return InputError(
        f"{source}: no column {theirs!r}; the data has {', '.join(map(repr, names)):.400}. {advice}"
        f"Write data.columns: {{{ours}: NAME}}, with the data's own name on the right"
    )


def _shape(known: set[str], mapped: set[str], with_answers: bool) -> str | None:
    """The column that a row is read from. One that the config maps goes first."""
    has_answers, is_text = not with_answers or "completion" in known, with_answers and "prompt" not in known
    usable = {"prompt": has_answers, "messages": True, "conversations": True, "text": is_text}
    choices = [name for name in usable if usable[name] and name in known]
    return next((name for name in choices if name in mapped), next(iter(choices), None))


def _row(
    index: int,
    place: str,
    columns: dict[str, Any],
    shape: str,
    system: object,
    config: DataConfig,
    with_answers: bool,
    read: Reader,
) -> Example:
    if columns.get("chat_template_kwargs"):
        raise InputError(f"{place}: rows cannot have their own chat_template_kwargs; use model.template_options")
    prompt: Prompt
    completion: Prompt | None = None
    if shape == "text":
        prompt, completion = "", _completion(columns.pop(shape), "", place, read)
    else:  # without answers the model speaks in place of the last message, which rewards still get
        value = columns.pop(shape) if shape == "prompt" or with_answers else columns[shape]
        prompt = _prompt(value, place, system, config, read)
        if shape == "prompt":
            completion = _completion(columns["completion"], prompt, place, read) if with_answers else None
        elif with_answers:
            prompt, completion = _split(prompt, place)
        elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and len(prompt) > 1:
            prompt = prompt[:-1]
    if isinstance(prompt, list) and isinstance(completion, list):
        check_losses(prompt, completion, place)
    tools = _tools(columns["tools"], place) if with_answers and columns.get("tools") else []
    if shape == "conversations":  # ShareGPT's schemas are bare
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Example(index, place, prompt, columns, completion, tools or ())


def _tools(value: Any, place: str) -> list[dict[str, Any]]:
    """An SFT row may bring its own schemas, which data sets often store as a string of JSON."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    are_objects = isinstance(value, list) and all(isinstance(schema, dict) for schema in value)
    if not (are_objects and all(isinstance(schema.get("function") or {}, dict) for schema in value)):
        raise InputError(f'{place}: "tools" must be a list of JSON schemas, not {value!r:.80}')
    # Parquet gives every schema every field.
    return [{key: field for key, field in schema.items() if field or key != "function"} for schema in value]


def _split(messages: Prompt, place: str) -> tuple[Prompt, Prompt]:
    """What comes before the assistant first speaks, and the rest."""
    roles = [] if isinstance(messages, str) else [message["role"] for message in messages]
    if "assistant" not in roles[1:] or roles[0] == "assistant":
        raise InputError(f'{place}: "messages" must be a list in which the role "assistant" answers an earlier one')
    return messages[: roles.index("assistant")], messages[roles.index("assistant") :]


def _completion(value: object, prompt: Prompt, place: str, read: Reader) -> Prompt:
    value = unspelt(value, place)
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if value is None or value in ("", []):
        raise InputError(f"{place}: the completion is missing or empty")
    if isinstance(value, str):
        return value if isinstance(prompt, str) else [{"role": "assistant", "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{place}: a completion is a string or a list of messages, not {value!r:.80}")
    if isinstance(prompt, str):
        raise InputError(f"{place}: the completion is a list of messages but the prompt is not; set data.chat: true")
    return check_messages(value, place, read)


def _prompt(value: object, place: str, system: object, config: DataConfig, read: Reader) -> Prompt:
    """`system` is the row's own."""
    value = unspelt(value, place)
    if not value or (isinstance(value, str) and value.isspace()):
        raise InputError(f"{place}: the prompt is missing or empty")
    if isinstance(value, str):
        if not (config.chat or config.system):
            return value
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{place}: a prompt is a string or a list of messages, not {value!r:.80}")
    messages = check_messages(value, place, read)
    system = system if isinstance(system, str) and system.strip() else config.system
    if system and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def unseen_columns(rows: Sequence[Example]) -> Iterator[str]:
    """A warning for each column that looks as if it were meant for the model, and is not in the prompt."""
    for name in rows[0].columns if rows else ():
        if (remedy := UNSEEN.get(name.lower())) and (row := next((r for r in rows if _is_unseen(r, name)), None)):
            yield f"{row.place}: the model does not see the column {name!r}; {remedy}"
        elif not (rows[0].images or isinstance(value := rows[0].columns[name], dict | list)) and is_media(value):
            remedy = f"for an image, write data.columns: {{image: {name}}}"
            yield f"{rows[0].place}: the model does not see the column {name!r}; {remedy}"


def _is_unseen(row: Example, name: str) -> bool:
    if name.lower() in COLUMNS:
        return bool(row.columns[name]) and not (row.images or row.tools)
    if not row.columns[name] or name.lower() in ("tools", "functions"):
        return bool(row.columns[name]) and not row.tools
    value, shown = str(row.columns[name]).strip(), row.prompt or row.completion or ""
    is_the_chat = name.lower() != "history" and isinstance(shown, list) and SPELT.match(value)
    return not is_the_chat and value not in (shown if isinstance(shown, str) else "".join(m["content"] for m in shown))
