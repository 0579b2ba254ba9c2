"""An agent's rows and learner tokens with splicing, and with each history rendered and encoded again.

    python -m benchmarks.splicing [RUN]

RUN is a run of configs/lookup/agent.yaml, whose sampled turns are played again. The Qwen3 episodes are written here.
"""

import asyncio
import json
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from statistics import fmean

from actors.agents.dialogue import Dialogue
from actors.agents.protocols import chat
from actors.agents.tree import Tree
from actors.engines import Sample
from actors.rollout.recorder import Recorder
from benchmarks.measuring import MODEL, freeze
from benchmarks.templates import trl_templates
from common.chat.overlap import shared
from common.chat.parsing import Parser
from common.chat.prefixes import TOOL
from common.config import ModelConfig
from common.data.examples import Example
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import to_sequences

QUESTIONS, CALLS = 2, 3  # in a Qwen3 episode, and for each question


async def play(tokenizer, parser, opening, tools, turns, is_spliced):
    """`turns` are the sampled IDs, each with the replies that it got. The client does not send reasoning back."""

    async def sample(context, number, *_):
        ids = turns[number][0]
        return Sample(ids, [0.0] * len(ids), [0] * len(ids), "stop")

    recorder, messages = Recorder(Example(0, "", "", {}), tokenizer, (), sample, "buffer", 10**6), list(opening)
    dialogue = Dialogue(recorder, parser, len(turns))
    for _, replies in turns:
        dialogue.tree = dialogue.tree if is_spliced else Tree()  # with no memory, it renders as any server does
        body = {"messages": messages, "tools": tools}
        said = chat.write(body, await dialogue.answer(chat.read(body)))["choices"][0]["message"]
        messages += [{key: said[key] for key in said if not key.startswith("reasoning")}, *replies]
    rows = sorted(row.token_ids.tolist() for row in to_sequences(recorder.turns))
    distinct = sum(len(row) - shared(row, before) for row, before in zip(rows, [[], *rows], strict=False))
    return len(rows), sum(map(len, rows)), distinct


def recorded(store):
    for step in store.archive_steps():
        for row in store.read_archive(step).to_pylist():
            told, pairs = json.loads(row["messages"]), zip(row["token_ids"], row["loss_mask"], strict=True)
            sampled = [[token for token, _ in run] for mask, run in groupby(pairs, lambda pair: pair[1]) if mask]
            roles = groupby(told["completion"], lambda message: message["role"] == "assistant")
            replies = [list(run) for is_own, run in roles if not is_own]
            yield told["prompt"], told["tools"], list(zip(sampled, [*replies, []], strict=True))


def written(tokenizer):
    thought, turns = "<think>\n" + "Let me see. " * 25 + "\n</think>\n\n", []
    call = '<tool_call>\n{"name": "look_up", "arguments": {"word": "room"}}\n</tool_call>'
    for _ in range(QUESTIONS):
        turns += [(thought + call, {"role": "tool", "content": "A fact. " * 33})] * CALLS
        turns += [(thought + "That is all.", {"role": "user", "content": "And what else?"})]
    ids = [(tokenizer.encode(f"{text}<|im_end|>"), [reply]) for text, reply in turns]
    return [([{"role": "user", "content": "What is known?"}], [TOOL], ids)]


def report(name, tokenizer, episodes):
    parser, episodes = Parser(tokenizer), list(episodes)
    for label, is_spliced in (("Spliced", True), ("Encoded again", False)):
        found = [asyncio.run(play(tokenizer, parser, *episode, is_spliced)) for episode in episodes]
        rows, tokens, distinct = map(fmean, zip(*found, strict=True))
        print(f"| {name}, {len(episodes)} episode(s) | {label} | {rows:.2f} | {tokens:.0f} | {distinct:.0f} |")


def main():
    print("| Episodes | History | Rows | Tokens in the rows | Distinct tokens |\n" + "| --- " * 5 + "|")
    for store in (RunStore(Path(run)) for run in sys.argv[1:]):
        report("The recipe", Tokenizer(store.tokenizer()), recorded(store))
    with tempfile.NamedTemporaryFile("w") as file:
        print(trl_templates()["qwen3"], file=file, end="", flush=True)
        tags = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
        tokenizer = Tokenizer(freeze(ModelConfig(name=MODEL, chat_template=Path(file.name), tags=tags)))
    report("Qwen3's template", tokenizer, written(tokenizer))


if __name__ == "__main__":
    main()
