"""Times the torch engine on episodes of 4 turns and of 40. See docs/benchmarks.md."""

import argparse
import asyncio
import time

import numpy as np

from actors.engines import EngineSettings, Request, create_engine
from benchmarks.measuring import MODEL, THREADS, describe_machine, ratio, spread
from common.config import ModelConfig, RolloutConfig
from common.hardware import Hardware

EPISODES, PROMPT_TOKENS, TURN_TOKENS, REPLY_TOKENS, IDS = 4, 100, 8, 24, 49152


async def time_episodes(turns):
    length = PROMPT_TOKENS + turns * (TURN_TOKENS + REPLY_TOKENS)
    hardware, rollout = Hardware("cpu", THREADS), RolloutConfig(engine="torch")
    engine = create_engine(EngineSettings(ModelConfig(name=MODEL), rollout, hardware, IDS, (), length))
    random = np.random.default_rng(0)
    prompt = random.integers(IDS, size=PROMPT_TOKENS).tolist()

    async def play(episode):
        context = prompt
        for turn in range(turns):
            request = Request(tuple(context), (episode * turns + turn,), TURN_TOKENS, 1, episode=episode)
            [sample] = await engine.generate(request)
            context = [*context, *sample.token_ids, *random.integers(IDS, size=REPLY_TOKENS).tolist()]

    await engine.generate(Request(tuple(prompt), tuple(range(EPISODES)), TURN_TOKENS, 1))  # it leaves nothing cached
    started = time.perf_counter()
    await asyncio.gather(*map(play, range(EPISODES)))
    engine.close()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    describe_machine("torch", "transformers")
    few, many = zip(*([asyncio.run(time_episodes(turns)) for turns in (4, 40)] for _ in range(repeats)), strict=True)
    print(f"4 turns: {spread(few, '.2f')} s; 40 turns: {spread(many)} s; {ratio(many, few)} times as long")


if __name__ == "__main__":
    main()
