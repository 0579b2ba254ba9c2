"""Refuses, before any model is loaded, a template through which the model could not hear a reply."""

from itertools import compress

from common.chat.conversation import Conversation
from common.chat.parsing import Parser
from common.chat.prefixes import TOOL, probes
from common.chat.template import RenderError
from common.errors import InputError
from common.tokenizer.tokenizer import Tokenizer


def require_turns(tokenizer: Tokenizer, tools: bool, user: bool, section: str = "model") -> str | None:
    """Returns a warning, if there is one. A teacher's calls are never read, as it writes none."""
    for role in compress(["tool", "user"], [tools, user]):
        probe = probes(tokenizer.template)[role]
        answer, reply = probe.turns[0]
        try:
            conversation = Conversation(tokenizer, probe.opening, probe.tools, "buffer")
            conversation.extend(tokenizer.encode("a"), answer, [reply])
        except RenderError as error:
            raise InputError(
                f"the {section}'s chat template cannot take a {role}'s reply: {error}. Set {section}.chat_template"
            ) from None
    if tools and section == "model" and not Parser(tokenizer).reads_calls:
        raise InputError(
            "tools: the chat template writes no tool calls, or writes them in a form that cannot be read back. "
            "Set model.chat_template to one that does, such as configs/lookup/template.jinja for ChatML models, "
            "or describe the form in model.response_template"
        )
    if tools and TOOL["function"]["name"] not in tokenizer.template.render([{"role": "user", "content": "."}], [TOOL]):
        return f"the {section}'s chat template does not show it the tools, so the prompts must describe them"
    return None
