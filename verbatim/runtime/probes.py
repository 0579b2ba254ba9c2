"""Has each engine sample a few tokens for the learner to judge, and many more where a few leave a doubt."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ray import ObjectRef

from actors.rollout.tasks import GroupTask
from common.messages import CONCLUSIVE_TOKENS, Gap
from verbatim.runtime.cache_loan import CacheLoan
from verbatim.runtime.calls import each
from verbatim.runtime.supervisor import LEARNER, Supervisor

PROMPTS_AT_ONCE = 16

Probe = Callable[[int], GroupTask]  # gives as many different groups as are asked for, by number


@dataclass(frozen=True)
class Prober:
    """Its results leave out the actors that were lost meanwhile."""

    supervisor: Supervisor
    loan: CacheLoan

    def briefly(self, names: Collection[str], probe: Probe) -> dict[str, Gap]:
        gaps = self._judge(self._sample(names, probe, 1, 1))
        suspects = [name for name, gap in gaps.items() if not gap]
        return {name: gap for name, gap in gaps.items() if gap} | self.conclusively(suspects, probe)

    def conclusively(self, names: Collection[str], probe: Probe) -> dict[str, Gap]:
        # Without the group that raised the suspicion, which was singled out for its gap.
        gaps = self._judge(self._sample(names, lambda number: probe(number + 1), PROMPTS_AT_ONCE, CONCLUSIVE_TOKENS))
        return {name: gap for name, gap in gaps.items() if gap}

    def _sample(
        self, names: Collection[str], probe: Probe, at_once: int, least_tokens: int
    ) -> dict[str, list[ObjectRef]]:
        """References to each actor's groups. Answers may be one token long, so it can take many rounds."""
        tokens: Counter[str] = Counter()
        rounds: dict[str, list[ObjectRef]] = defaultdict(list)
        first = 0
        while short := [name for name in self.supervisor.living(names) if tokens[name] < least_tokens]:
            self.loan.to_engines()
            tasks = [probe(number) for number in range(first, first + at_once)]
            calls = each(self.supervisor.living(short), "probe", tasks)
            tokens.update(self.supervisor.wait("a probe", {name: count for name, (count, _) in calls.items()}))
            for name, (_, tables) in calls.items():
                rounds[name].append(tables)
            first += at_once
        return rounds

    def _judge(self, sampled: dict[str, list[ObjectRef]]) -> dict[str, Gap | None]:
        gaps = {}
        for name, rounds in sampled.items():
            self.loan.to_learner()
            if name in self.supervisor.rollouts:
                calls = each(self.supervisor.ranks, "probe", name, first=rounds)
                gaps[name] = self.supervisor.wait(f"the probe of {name}", calls)[LEARNER]
        return gaps
