"""Prints lines and tables, in which text from users and models stays text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import rich.console
from rich.table import Column, Table
from rich.text import Text

from actors.rollout.tasks import GroupReport
from common.chat.template import Message
from common.data.examples import Prompt
from verbatim.text import printable

EXCERPT = 200
ERRORS_SHOWN = 3
EARLIER_SHOWN = 6
MOST_TOPICS = 50


class Console:
    def __init__(self) -> None:
        self._console = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        if not self._console.is_terminal:
            self._console.width = 1000  # so that a table in a log keeps each row on a line
        self._tool_errors: set[str] = set()
        self._topics: set[str] = set()

    def say(self, text: str = "", style: str | None = None) -> None:
        self._console.print(self._plain(text), style=style)

    def warn(self, text: str) -> None:
        for line in f"warning: {text}".split("\n"):
            self.say(line, "yellow")

    def doing(self, activity: str) -> None:
        self.say(f"{activity} ...", "dim")

    def draw(self, picture: Callable[[], Text]) -> None:
        """Only where there are colours."""
        if self._console.color_system and not self._console.no_color:
            self._console.print(picture())

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """The first row is the heading."""
        table = Table(*(Column(self._plain(name), overflow="fold") for name in rows[0]), box=None, pad_edge=False)
        for row in rows[1:]:
            table.add_row(*map(self._plain, row))
        self._console.print(table, soft_wrap=False)

    def prompt(self, prompt: Prompt) -> None:
        question = prompt if isinstance(prompt, str) else prompt[-1].get("content", "")
        self.say(f"  prompt  {'...' if len(question) > EXCERPT else ''}{question[-EXCERPT:]}", "dim")

    def answer(self, text: str, reward: float | None, earlier: Sequence[Message] = ()) -> None:
        for message in earlier[-EARLIER_SHOWN:]:
            self.say(f"  {message['role'][:6].replace('assist', 'model'):<6}  {message['content'][:EXCERPT]}", "dim")
        self.say(f"  {number(reward, '.2f'):<6}  {text[:EXCERPT]}{'...' if len(text) > EXCERPT else ''}")

    def reward_errors(self, reports: Sequence[GroupReport]) -> None:
        counts = Counter(error for report in reports for error in report.errors)
        for (name, cause), count in counts.most_common(ERRORS_SHOWN):
            self.warn(f"reward {name} left {count} completion(s) unscored: {printable(cause)}")
        if others := sum(count for _, count in counts.most_common()[ERRORS_SHOWN:]):
            self.warn(f"and {others} more reward error(s)")
        failures = Counter(error for report in reports if report.tool_use for error in report.tool_use.errors)
        for cause, count in failures.most_common(ERRORS_SHOWN):
            if (kind := cause.partition(":")[0]) not in self._tool_errors:  # the model learns from it, so once will do
                self._tool_errors.add(kind)
                self.warn(f"{count} tool call(s) failed, and the model was told: {printable(cause)}")
        for topic, text in (notice for report in reports if report.tool_use for notice in report.tool_use.notices):
            self.once(topic, text)

    def once(self, topic: str, text: str) -> None:
        if topic not in self._topics and len(self._topics) < MOST_TOPICS:
            self._topics.add(topic)
            self.warn(text)

    def _plain(self, text: str) -> str:
        encoding = self._console.encoding  # a model may write what the locale cannot
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def reward_parts(names: Iterable[str]) -> dict[str, str]:
    """Labels for the metrics that are one reward's mean or one task's. A lone reward only repeats the total."""
    matches = (re.fullmatch(r"rewards/(.+)/mean|tasks/([^/]+)/reward", name.removeprefix("eval_")) for name in names)
    labels = {match[0]: match[1] or f"task {match[2]}" for match in matches if match}
    return labels if len(labels) > 1 else {}
