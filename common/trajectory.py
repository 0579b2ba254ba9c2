"""Trajectories as Arrow tables: one table per group, one row per token sequence. See docs/formats.md."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from common.errors import RunError
from common.groups import GroupId
from common.tokenizer.frozen import FrozenTokenizer

FORMAT = 1
TOKEN_COLUMNS = {
    "token_ids": pa.int32(),
    "loss_mask": pa.uint8(),  # not bool: Arrow packs those into bits, which NumPy would have to copy
    "logprobs": pa.float32(),
    "policy_versions": pa.int32(),
}
TEACHER_COLUMNS = {"teacher_chunks": pa.int32(), "teacher_logprobs": pa.float32(), "teacher_ranked": pa.float32()}
SCHEMA = pa.schema(
    {name: pa.list_(kind) for name, kind in TOKEN_COLUMNS.items()}
    | {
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


@dataclass(frozen=True)
class Grades:
    """What a teacher made of some tokens. A chunk is a run of them that covers the same bytes as a run of its own."""

    chunks: np.ndarray  # each token's place in its chunk, from 1; 0 if it is in none
    logprobs: np.ndarray  # the whole chunk's on its first token, and 0 on all others
    ranked: np.ndarray  # [chunks, k + 1], flattened: its k highest probabilities, then the rest. Empty unless for ULD


@dataclass(frozen=True)
class Row:
    """Entry i of each array describes token i."""

    token_ids: np.ndarray
    loss_mask: np.ndarray
    # None in SFT, where the tokens were written and not sampled.
    logprobs: np.ndarray | None = None
    policy_versions: np.ndarray | None = None
    teacher: Grades | None = None


@dataclass(frozen=True)
class Episode:
    rows: tuple[Row, ...]
    reward: float | None = None  # None is unscored
    trainable: bool = True
    finish_reason: str = "stop"
    # For the archive. The learner does not read these back.
    reward_values: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def sampled_tokens(self) -> int:
        return sum(int(row.loss_mask.sum()) for row in self.rows)

    @property
    def chunks(self) -> int:
        return sum(int((row.teacher.chunks == 1).sum()) for row in self.rows if row.teacher)


@dataclass(frozen=True)
class Group:
    id: GroupId
    prompt_id: int
    episodes: tuple[Episode, ...]


def to_table(group: Group, fingerprint: str, teacher: str | None = None) -> pa.Table:
    """`teacher` is the fingerprint of the teacher's tokenizer, if the rows have its grades."""
    entries = [
        {name: getattr(row, name) for name in TOKEN_COLUMNS}
        | {f"teacher_{name}": value for name, value in (vars(row.teacher) if row.teacher else {}).items()}
        | {f"rewards/{name}": value for name, value in episode.reward_values.items()}
        | {
            "step": group.id.step,
            "group_id": str(group.id),
            "prompt_id": group.prompt_id,
            "episode_id": episode_id,
            "row_index": row_index,
            "trainable": episode.trainable,
            "reward": episode.reward,
            "finish_reason": episode.finish_reason,
            "extras": json.dumps(episode.extras) if episode.extras else None,
        }
        for episode_id, episode in enumerate(group.episodes)
        for row_index, row in enumerate(episode.rows)
    ]
    rewards = [pa.field(f"rewards/{name}", pa.float64()) for name in group.episodes[0].reward_values]
    metadata = {"verbatim.format": str(FORMAT), "verbatim.fingerprint": fingerprint}
    metadata |= {"verbatim.teacher_fingerprint": teacher} if teacher else {}
    grades = [pa.field(name, pa.list_(kind)) for name, kind in TEACHER_COLUMNS.items() if teacher]
    return pa.Table.from_pylist(entries, pa.schema([*SCHEMA, *rewards, *grades], metadata))


def from_table(table: pa.Table, tokenizer: FrozenTokenizer, teacher: FrozenTokenizer | None = None) -> Group:
    """Validates a group. Its rows are views of the table's buffers."""
    metadata = table.schema.metadata or {}
    version = metadata.get(b"verbatim.format", b"none").decode()
    _require(version == str(FORMAT), f"its format is {version}, not {FORMAT}")
    tokenizer.require(metadata.get(b"verbatim.fingerprint", b"none").decode(), "a batch")
    for column in SCHEMA:
        present = column.name in table.column_names and table[column.name].type == column.type
        _require(present, f"it has no column {column.name} of type {column.type}")
    _require(len(table["group_id"].unique()) == 1, "it does not hold exactly one group")

    entries = table.select(["episode_id", "reward", "trainable", "finish_reason"]).to_pylist()
    _require(all(e["reward"] is None or np.isfinite(e["reward"]) for e in entries), "a reward is not finite")
    rows: dict[int, list[Row]] = {}
    found = _rows(table, tokenizer.id_count)
    if teacher:
        teacher.require(metadata.get(b"verbatim.teacher_fingerprint", b"none").decode(), "a batch's teacher")
        found = [replace(row, teacher=_grades(table, index, row)) for index, row in enumerate(found)]
    for entry, row in zip(entries, found, strict=True):
        rows.setdefault(entry["episode_id"], []).append(row)
    facts = {entry.pop("episode_id"): entry for entry in entries}
    episodes = tuple(Episode(tuple(rows[key]), **facts[key]) for key in sorted(rows))
    return Group(GroupId.parse(table["group_id"][0].as_py()), table["prompt_id"][0].as_py(), episodes)


def _rows(table: pa.Table, id_count: int) -> Sequence[Row]:
    lists = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in map(table.column, TOKEN_COLUMNS)]
    if is_written := all(column.null_count == len(column) for column in lists[2:]):
        lists = lists[:2]
    _require(not any(column.null_count or column.flatten().null_count for column in lists), "a token is null")
    lengths = lists[0].value_lengths()
    _require(all(column.value_lengths().equals(lengths) for column in lists), "its token columns differ in length")
    _require(lengths.to_numpy().min() > 0, "a row is empty")
    ends = np.cumsum(lengths.to_numpy())
    ids, mask, *sampled = columns = [column.flatten().to_numpy() for column in lists]
    _require(ids.min() >= 0 and ids.max() < id_count, f"a token ID is outside the tokenizer's 0 to {id_count - 1}")
    _require(mask.max() <= 1, "its loss mask is not made of 0 and 1")
    if not is_written:
        logprobs, versions = sampled
        _require(np.isfinite(logprobs).all(), "a logprob is not finite")
        _require(((versions >= 0) == mask).all(), "its loss mask is not 1 on exactly the sampled tokens")
    _require(not mask[ends - lengths.to_numpy()].any(), "a row's first token is sampled, with no context")
    return [Row(*parts) for parts in zip(*(np.split(column, ends[:-1]) for column in columns), strict=True)]


def _grades(table: pa.Table, index: int, row: Row) -> Grades:
    cells = [table[name][index].values if name in table.column_names else None for name in TEACHER_COLUMNS]
    kinds = [None if cell is None or cell.null_count else cell.type for cell in cells]
    _require(kinds == list(TEACHER_COLUMNS.values()), "it lacks the teacher's scores")
    chunks, logprobs, ranked = (cell.to_numpy() for cell in cells if cell is not None)
    _require(len(chunks) == len(logprobs) == len(row.token_ids), "its token columns differ in length")
    _require(np.isfinite(logprobs).all() and np.isfinite(ranked).all(), "a score of the teacher's is not finite")
    counts_up = (chunks == 0) | (chunks == 1) | (chunks == np.append(0, chunks[:-1]) + 1)
    _require(counts_up.all() and not chunks[row.loss_mask == 0].any(), "a chunk is not a run of sampled tokens")
    return Grades(chunks, logprobs, ranked)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise RunError(f"a batch was refused: {otherwise}")
