"""What was sampled, and the same in Arrow: a table for each group, a row for each sequence. See docs/formats.md."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import numpy as safetensors

from common.errors import RunError
from common.groups import GroupId
from common.image_tokens import Images, ProcessedImage, images_in
from common.tokenizer.frozen import FrozenTokenizer

FORMAT = 1
SCHEMA = pa.schema(
    {
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.uint8()),  # not bool: Arrow packs those into bits, which NumPy would have to copy
        "logprobs": pa.list_(pa.float32()),
        "policy_versions": pa.list_(pa.int32()),
        "step": pa.int32(),
        "group_id": pa.string(),
        "prompt_id": pa.int64(),
        "episode_id": pa.int32(),
        "row_index": pa.int32(),
        "trainable": pa.bool_(),
        "reward": pa.float64(),
        "finish_reason": pa.string(),
        "extras": pa.string(),
    }
)
NOTES = "task", "answer", "turn_rewards", "messages"  # columns of text that an archive may lack
TEACHER_COLUMNS = "teacher_chunks", "teacher_logprobs", "teacher_ranked"
KEPT_COLUMNS = "kept_counts", "kept_ids"  # the size of the set that each token was drawn from, and the sets end to end
TOP_COLUMNS = "top_ids", "top_logprobs"  # the sampler's likeliest tokens at each position
AGENT_ERROR = "agent_error"  # the extra of an episode whose agent failed
NO_ID, NO_LOGPROB = -1, -1e4  # fill those where it kept fewer. The probability is 0, and products stay finite
EXPERTS = "experts"  # for each sampled token, those of every layer at the position that predicted it
RAGGED = "teacher_ranked", "kept_ids", EXPERTS  # these have no entry for each token, as they would be mostly padding
# Only a group that has images has these. Each file and its pixels, by digest, are in the first row of the group.
IMAGE_PLACES, IMAGE_FILES, PIXELS = "image_places", "image_files", "pixels"
BY_DIGEST = pa.map_(pa.string(), pa.large_binary())

# By name, arrays whose entry i, a number or a vector, describes token i. Nothing that carries them needs their names.
Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Prefix(Sequence[int]):
    """The start of a list that grows, so that the turns of an episode hold the context that they share only once."""

    ids: list[int]
    length: int

    @classmethod
    def of(cls, context: Sequence[int], earlier: Sequence[int]) -> "Prefix":
        ids = earlier.ids if isinstance(earlier, Prefix) else []
        if list(context[: len(ids)]) != ids:
            ids = []
        ids += context[len(ids) :]
        return cls(ids, len(context))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return islice(self.ids, self.length)

    def __getitem__(self, index: Any) -> Any:
        return self.ids[: self.length][index]


@dataclass(frozen=True)
class Turn:
    context: Sequence[int]  # exactly what the engine was given
    ids: Sequence[int]
    columns: Columns = field(default_factory=dict)  # of `ids`; none if they were written and not sampled


@dataclass(frozen=True)
class TokenSequence:
    token_ids: np.ndarray
    loss_mask: np.ndarray
    columns: Columns = field(default_factory=dict)
    images: Images = field(default_factory=dict)

    def sampled(self, name: str) -> np.ndarray:
        """A column's entries for the tokens that train."""
        return self.columns[name] if name in RAGGED else self.columns[name][self.loss_mask == 1]


@dataclass(frozen=True)
class Episode:
    sequences: tuple[TokenSequence, ...]
    reward: float | None = None  # None is unscored
    trainable: bool = True
    finish_reason: str = "stop"
    reward_values: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, object] = field(default_factory=dict)  # this and the transcript are for the archive alone
    turn_rewards: Sequence[float] = ()  # the part of the reward that an environment gave to each turn
    transcript: str | None = None  # JSON of the prompt, the completion and the tools, as rewards saw them

    @property
    def turn_lengths(self) -> list[int]:
        """A template always writes something between two turns."""
        edges = (np.flatnonzero(np.diff(s.loss_mask, prepend=0, append=0)) for s in self.sequences)
        return [int(length) for own in edges for length in own[1::2] - own[::2]]

    @property
    def sampled_tokens(self) -> int:
        return sum(int(sequence.loss_mask.sum()) for sequence in self.sequences)

    @property
    def tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence in self.sequences)

    def without_pixels(self) -> "Episode":
        kept = ({at: replace(image, pixels={}) for at, image in own.images.items()} for own in self.sequences)
        return replace(self, sequences=tuple(replace(s, images=i) for s, i in zip(self.sequences, kept, strict=True)))

    @property
    def has_teacher_scores(self) -> bool:
        return any(np.any(sequence.columns.get("teacher_chunks")) for sequence in self.sequences)


@dataclass(frozen=True)
class Group:
    id: GroupId
    prompt_id: int
    episodes: tuple[Episode, ...]
    task: str = ""
    answer: str | None = None  # the row's, for the archive


def to_sequences(turns: Sequence[Turn]) -> tuple[TokenSequence, ...]:
    """Turns share a sequence while each context extends the last. So a token trains once, in the context it had."""
    runs: list[list[Turn]] = []
    so_far: list[int] = []
    for turn in turns:
        if not runs or list(turn.context[: len(so_far)]) != so_far:
            runs.append([])
        runs[-1].append(turn)
        so_far = [*turn.context, *turn.ids]
    return tuple(map(_joined, runs))


def _joined(turns: Sequence[Turn]) -> TokenSequence:
    ids = np.array([*turns[-1].context, *turns[-1].ids], np.int32)
    mask = np.zeros(len(ids), np.uint8)
    for turn in turns:
        mask[len(turn.context) : len(turn.context) + len(turn.ids)] = 1
    columns = {name: np.concatenate([turn.columns[name] for turn in turns]) for name in turns[0].columns}
    for name, sampled in list(columns.items()):
        if name not in RAGGED:
            blank = -1 if name == "policy_versions" else 0
            columns[name] = np.full((len(ids), *sampled.shape[1:]), blank, sampled.dtype)
            columns[name][mask == 1] = sampled
    return TokenSequence(ids, mask, columns, images_in(turns[-1].context))


def to_table(group: Group, fingerprint: str, teacher: str | None = None) -> pa.Table:
    """`teacher` is the fingerprint of the teacher's tokenizer, if the sequences have its scores."""
    entries: list[dict[str, object]] = [
        {name: list(values) if values.ndim > 1 else values for name, values in sequence.columns.items()}
        | {f"rewards/{name}": value for name, value in episode.reward_values.items()}
        | {
            "token_ids": sequence.token_ids,
            "loss_mask": sequence.loss_mask,
            "step": group.id.step,
            "group_id": str(group.id),
            "prompt_id": group.prompt_id,
            "episode_id": episode_id,
            "row_index": index,
            "trainable": episode.trainable,
            "reward": episode.reward,
            "finish_reason": episode.finish_reason,
            "extras": json.dumps(episode.extras) if episode.extras else None,
            "task": group.task or None,
            "answer": group.answer,
            "turn_rewards": json.dumps(episode.turn_rewards) if any(episode.turn_rewards) else None,
            "messages": None if index else episode.transcript,
            IMAGE_PLACES: json.dumps([[at, at + len(own.ids), own.digest] for at, own in sequence.images.items()]),
        }
        for episode_id, episode in enumerate(group.episodes)
        for index, sequence in enumerate(episode.sequences)
    ]
    fields = [*SCHEMA, *((f"rewards/{name}", pa.float64()) for name in group.episodes[0].reward_values)]
    fields += [(name, pa.string()) for name in NOTES]
    for name, values in group.episodes[0].sequences[0].columns.items():
        if name not in SCHEMA.names:
            kind = pa.from_numpy_dtype(values.dtype)
            fields.append((name, pa.list_(pa.list_(kind, values.shape[1]) if values.ndim > 1 else kind)))
    if images := {own.digest: own for e in group.episodes for s in e.sequences for own in s.images.values()}:
        fields += [(IMAGE_PLACES, pa.string()), (IMAGE_FILES, BY_DIGEST), (PIXELS, BY_DIGEST)]
        entries[0][IMAGE_FILES] = {digest: image.file for digest, image in images.items()}
        entries[0][PIXELS] = {digest: safetensors.save(dict(image.pixels)) for digest, image in images.items()}
    metadata = {"verbatim.format": str(FORMAT), "verbatim.fingerprint": fingerprint}
    metadata |= {"verbatim.teacher_fingerprint": teacher} if teacher else {}
    return pa.Table.from_pylist(entries, pa.schema(fields, metadata))


def stamp(table: pa.Table, name: str) -> str:
    """The table's format, or one of its fingerprints."""
    return (table.schema.metadata or {}).get(f"verbatim.{name}".encode(), b"none").decode()


def from_table(table: pa.Table, tokenizer: FrozenTokenizer, teacher: FrozenTokenizer | None = None) -> Group:
    """Validates a group. Its arrays are views of the table's buffers."""
    _require(stamp(table, "format") == str(FORMAT), f"its format is {stamp(table, 'format')}, not {FORMAT}")
    tokenizer.require(stamp(table, "fingerprint"), "a batch")
    for column in SCHEMA:
        present = column.name in table.column_names and table[column.name].type == column.type
        _require(present, f"it has no column {column.name} of type {column.type}")
    _require(len(table["group_id"].unique()) == 1, "it does not hold exactly one group")
    names = [c.name for c in table.schema if pa.types.is_list(c.type) and table[c.name].null_count < len(table)]
    if teacher:
        teacher.require(stamp(table, "teacher_fingerprint"), "a batch's teacher")
        _require(set(TEACHER_COLUMNS) <= set(names), "it lacks the teacher's scores")

    facts = table.select(["episode_id", "reward", "trainable", "finish_reason"]).to_pylist()
    _require(all(np.isfinite(fact["reward"] or 0) for fact in facts), "a reward is not finite")
    read = [name for name in table.column_names if name.startswith("rewards/") or name in ("task", "turn_rewards")]
    notes, episodes = table.select(["episode_id", *read]).to_pylist(), []
    images = _images(table, tokenizer)
    for _, (first, *others) in groupby(range(len(facts)), lambda index: facts[index].pop("episode_id")):
        arrays = {index: {name: _array(table[name][index].values) for name in names} for index in (first, *others)}
        values = {name.removeprefix("rewards/"): value for name, value in notes[first].items() if "/" in name}
        facts[first] |= {"reward_values": values, "turn_rewards": json.loads(notes[first].get("turn_rewards") or "[]")}
        sequences = tuple(_checked(own, images[index], tokenizer.id_count) for index, own in arrays.items())
        episodes.append(Episode(sequences, **facts[first]))
    group, prompt = GroupId.parse(table["group_id"][0].as_py()), table["prompt_id"][0].as_py()
    return Group(group, prompt, tuple(episodes), notes[0].get("task") or "")


def _images(table: pa.Table, tokenizer: FrozenTokenizer) -> list[Images]:
    """For each row."""
    if IMAGE_PLACES not in table.column_names:
        return [{}] * len(table)
    _require(tokenizer.takes_images, "it has images, and the run takes none")
    pixels, known = dict(table[PIXELS][0].as_py()), dict[str, ProcessedImage]()
    found: list[Images] = []
    for ids, mask, spelt in zip(table["token_ids"], table["loss_mask"], table[IMAGE_PLACES].to_pylist(), strict=True):
        for start, stop, digest in (places := json.loads(spelt)):
            own = tuple(ids.values[start:stop].to_pylist())
            if digest not in known:
                _require(
                    arrays := safetensors.load(pixels[digest]) if digest in pixels else {}, "an image has no pixels"
                )
                known[digest] = ProcessedImage(digest, own, b"", arrays)
            is_context = len(own) == stop - start and not any(mask.values[start:stop].to_pylist())
            _require(is_context and known[digest].ids == own, "an image is not where the row says")
        found.append({start: known[digest] for start, _, digest in places})
    return found


def _array(values: pa.Array) -> np.ndarray:
    _require(values is not None and not values.null_count, "a token is null")
    if pa.types.is_fixed_size_list(values.type):
        return _array(values.flatten()).reshape(len(values), -1)
    return values.to_numpy(zero_copy_only=False)


def _checked(columns: dict[str, np.ndarray], images: Images, id_count: int) -> TokenSequence:
    _require({"token_ids", "loss_mask"} <= columns.keys(), "a token is null")
    lengths = {len(values) for name, values in columns.items() if name not in RAGGED}
    _require(len(lengths) == 1, "its token columns differ in length")
    ids, mask = columns.pop("token_ids"), columns.pop("loss_mask")
    _require(len(ids), "a row is empty")
    _require(ids.min() >= 0 and ids.max() < id_count, f"a token ID is outside the tokenizer's 0 to {id_count - 1}")
    _require(mask.max() <= 1, "its loss mask is not made of 0 and 1")
    for name, values in columns.items():
        _require(np.isfinite(values).all(), f"a value in {name} is not finite")
    if columns:
        _require({"logprobs", "policy_versions"} <= columns.keys(), "a token is null")
        _require(
            ((columns["policy_versions"] >= 0) == mask).all(), "its loss mask is not 1 on exactly the sampled tokens"
        )
    _require(not mask[0], "a row's first token is sampled, with no context")
    if (chunks := columns.get("teacher_chunks")) is not None:
        counts_up = (chunks == 0) | (chunks == 1) | (chunks == np.append(0, chunks[:-1]) + 1)
        _require(counts_up.all() and not chunks[mask == 0].any(), "a chunk is not a run of sampled tokens")
    for first, second in (KEPT_COLUMNS, TOP_COLUMNS):
        _require((first in columns) == (second in columns), f"it has only one of {first} and {second}")
    if (experts := columns.get(EXPERTS)) is not None:
        _require(len(experts) == mask.sum() and experts.min() >= 0, "it has not the experts of each sampled token")
    if "kept_ids" in columns:
        _check_kept(columns["kept_counts"], columns["kept_ids"], ids, mask, id_count)
    if (top := columns.get("top_ids")) is not None:
        _require(
            top.ndim == 2 and top.shape == columns["top_logprobs"].shape, "its top IDs and logprobs do not pair up"
        )
        _require(
            top.min() >= NO_ID and top.max() < id_count, f"a top ID is outside the tokenizer's 0 to {id_count - 1}"
        )
    return TokenSequence(ids, mask, columns, images)


def _check_kept(counts: np.ndarray, kept: np.ndarray, ids: np.ndarray, mask: np.ndarray, id_count: int) -> None:
    _require(counts.min() >= 0 and counts.sum() == len(kept), "its kept sets do not have the sizes that it gives")
    _require(((kept >= 0) & (kept < id_count)).all(), f"a kept ID is outside the tokenizer's 0 to {id_count - 1}")
    owners = np.repeat(np.arange(len(ids)), counts)
    is_own = np.array_equal(owners[kept == ids[owners]], np.flatnonzero(mask))
    _require(is_own and not counts[mask == 0].any(), "its kept sets do not hold each sampled token once")


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise RunError(f"a batch was refused: {otherwise}")
