"""The peak memory of recording one episode, as its turns grow. Usage: python -m benchmarks.episode_memory"""

import asyncio
import tracemalloc

from actors.engines import Sample
from actors.rollout.recorder import Recorder
from benchmarks.measuring import MODEL, freeze
from common.chat.prompts import prompt_ids
from common.config import ModelConfig
from common.data.examples import Example
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import to_sequences

WORDS = 100  # in each answer and each reply


async def record(tokenizer, history, turns):
    async def sample(context, turn, *_):
        ids = [*tokenizer.encode(f"Answer {turn}:" + " word" * WORDS), tokenizer.stop_ids[0]]
        return Sample(ids, [-1.0] * len(ids), [0] * len(ids), "stop")

    example = Example(0, "", [{"role": "user", "content": "Begin."}], {})
    recorder = Recorder(example, tokenizer, prompt_ids(tokenizer, example), sample, history, 10**9)
    for turn in range(turns):
        await recorder.generate()
        recorder.reply(recorder.messages[-1], [{"role": "user", "content": f"Reply {turn}:" + " more" * WORDS}])
    return to_sequences(recorder.turns)


def peak_bytes(tokenizer, history, turns):
    asyncio.run(record(tokenizer, history, 2))  # fills the caches that every episode shares
    tracemalloc.start()
    asyncio.run(record(tokenizer, history, turns))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main():
    tokenizer = Tokenizer(freeze(ModelConfig(name=MODEL)))
    for history in ("buffer", "template"):
        few, many = (peak_bytes(tokenizer, history, turns) for turns in (10, 100))
        print(
            f"{history}: {few / 1e6:.2f} MB for 10 turns, {many / 1e6:.2f} MB for 100, {many / few:.1f} times as much"
        )


if __name__ == "__main__":
    main()
