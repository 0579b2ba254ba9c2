"""The `verbatim` command. It imports what a command needs only when that command runs."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import verbatim
from verbatim.shadowing import shadowed
from verbatim.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(help="A YAML config.", metavar="CONFIG")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Settings to change, such as train.steps=10.", metavar="[KEY=VALUE]...")
]
Base = Annotated[str | None, typer.Option(help="An adapter's base, if its config names another.", metavar="MODEL")]
RemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that a model ships with.")]
Trained = Annotated[str, typer.Argument(help="A run, a checkpoint, a merged folder or an adapter.", metavar="RUN")]
System = Annotated[str | None, typer.Option(help="In place of the run's system prompt. Empty text is none.")]
MaxLength = Annotated[
    int | None, typer.Option(help="The most tokens in a conversation. By default the run's, or 8192.")
]
Engine = Annotated[str, typer.Option(help="Or vllm or torch. The default is the one that a run picks.")]
TAKES_OVERRIDES = {"ignore_unknown_options": True}  # so that --train.steps=10 gets our own message


def _print_version(wanted: bool) -> None:
    if wanted:
        from verbatim.version import __version__

        print(f"verbatim {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Token-exact GRPO post-training of language models on Ray."""


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write it.", metavar="[FOLDER]")] = Path(),
    model: Annotated[str | None, typer.Option(help="A hub name or a folder, in place of SmolLM2-135M.")] = None,
) -> None:
    """Write a project that trains as it is: a config, a reward and data."""
    config = verbatim.init(folder, model) if model else verbatim.init(folder)
    print(printable(f"wrote {config}, with rewards.py, train.jsonl and eval.jsonl beside it"))
    print(printable(f"next: verbatim train {shlex.quote(str(config))}"))


@app.command(context_settings=TAKES_OVERRIDES)
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train with GRPO. Run again, it resumes from the last checkpoint."""
    verbatim.train(config, overrides or [])


@app.command(context_settings=TAKES_OVERRIDES)
def sft(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train on written answers. Run again, it resumes from the last checkpoint."""
    verbatim.sft(config, overrides or [])


@app.command(context_settings=TAKES_OVERRIDES)
def distill(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train on a teacher's scores of the model's own samples. Run again, it resumes from the last checkpoint."""
    verbatim.distill(config, overrides or [])


@app.command("eval", context_settings=TAKES_OVERRIDES)
def evaluate(config: ConfigFile, overrides: Overrides = None) -> None:
    """Sample and score held-out prompts, with one model or several."""
    verbatim.evaluate(config, overrides or [])


@app.command()
def compare(
    evaluations: Annotated[
        list[str], typer.Argument(help="RUN@STEP, or RUN/evals/001@MODEL_NUMBER.", metavar="EVALUATION...")
    ],
) -> None:
    """Compare stored evaluations prompt by prompt, without sampling again."""
    verbatim.compare(*evaluations)


@app.command(context_settings=TAKES_OVERRIDES)
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    prompts: Annotated[int, typer.Option(min=0, help="Rows to try the model on. With 0, no weights are loaded.")] = 3,
) -> None:
    """Try a config's data, template, resources and rewards, without training."""
    verbatim.check(config, overrides or [], prompts)


@app.command()
def doctor(
    engine: Engine = "auto",
    timeout: Annotated[float, typer.Option(help="For each group of checks.", metavar="SECONDS")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Try this machine's devices, kernels and engine on a random model. The status is 1 if a check fails."""
    from verbatim.commands.doctor.findings import show, show_summary

    result = verbatim.doctor(engine=engine, timeout_s=timeout, on_finding=None if as_json else show)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        show_summary(result)
    raise typer.Exit(1 if result.verdict == "fail" else 0)


@app.command()
def merge(
    run: Annotated[str, typer.Argument(help="A run's folder, a checkpoint or a PEFT adapter.", metavar="RUN")],
    out: Annotated[Path, typer.Argument(help="A new folder.", metavar="OUT")],
    dtype: Annotated[str, typer.Option(help="Or bfloat16 or float16, which round small updates away.")] = "float32",
    base: Base = None,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Write a plain Hugging Face folder, checked against the unmerged model."""
    result = verbatim.merge(run, out, dtype=dtype, base=base, trust_remote_code=trust_remote_code)
    print(printable(f"merged {result.source} into {result.dir}"))
    if result.base:
        rounding = f", rounded to {result.quantization} as in training" if result.quantization else ""
        print(printable(f"its base is {result.base}{rounding}"))
    print(f"its logprobs differ from the unmerged ones by {result.gap:.1e}; {dtype} is allowed {result.tolerance:g}")
    for system in result.unwritten_systems:
        print(
            f"warning: the run trained with the system prompt {system!r:.200}, which the merged chat template does not "
            "write by itself. `verbatim serve` adds it; send it with each request to any other server"
        )


@app.command()
def serve(
    run: Trained,
    host: Annotated[str, typer.Option(help="Use 0.0.0.0 to let other machines call it.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(help="The key to require. Or set VERBATIM_API_KEY.")] = None,
    system: System = None,
    max_length: MaxLength = None,
    engine: Engine = "auto",
    base: Base = None,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Answer OpenAI's and Anthropic's clients with a trained model, prompted as it was in training."""
    verbatim.serve(**locals())


@app.command()
def chat(
    run: Trained,
    temperature: Annotated[float | None, typer.Option(help="In place of the run's. 0 takes the likeliest.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in an answer.")] = None,
    system: System = None,
    max_length: MaxLength = None,
    engine: Engine = "auto",
    base: Base = None,
    trust_remote_code: RemoteCode = False,
) -> None:
    """Talk to a trained model, a line at a time. /new begins again, and Ctrl-D ends."""
    verbatim.chat(**locals())


@app.command()
def audit(
    model: Annotated[str, typer.Argument(help="A hub name, or a model's, adapter's or run's folder.", metavar="MODEL")],
    tag: Annotated[list[str] | None, typer.Option(help="A tag that the model should have. May be repeated.")] = None,
    data: Annotated[Path | None, typer.Option(help="SFT rows to measure each tag on.", metavar="FILE")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the data's string prompts as user messages.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for the data's prompts.")] = None,
    max_rows: Annotated[int, typer.Option(min=1, help="Use the data's first rows.")] = 64,
    drift: Annotated[bool, typer.Option("--drift", help="Sample the data's prompts, and count re-encoding.")] = False,
    max_tokens: Annotated[int, typer.Option(help="For --drift.")] = 64,
    temperature: Annotated[float, typer.Option(help="For --drift.")] = 1.0,
    against: Annotated[str | None, typer.Option(help="A model to compare tokenizers with.", metavar="MODEL")] = None,
    code: Annotated[Path | None, typer.Option(help="Python files to search for erased tags.", metavar="DIR")] = None,
    template: Annotated[Path | None, typer.Option(help="A chat template to use instead.", metavar="FILE")] = None,
    base: Base = None,
    trust_remote_code: RemoteCode = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Look for what breaks tags in any model or adapter. The status is 1 if there is a fault."""
    result = verbatim.audit(
        model,
        tags=tag or [],
        data=data,
        chat=chat,
        system=system,
        max_rows=max_rows,
        drift=drift,
        max_tokens=max_tokens,
        temperature=temperature,
        against=against,
        code=code,
        template=template,
        base=base,
        trust_remote_code=trust_remote_code,
    )
    from verbatim.commands.audit.report import show

    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        show(result)
    raise typer.Exit(1 if result.verdict == "fail" else 0)


@app.command()
def inspect(
    run: Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN")],
    step: Annotated[str | None, typer.Option(help="One, or a range such as 5:10. Else the newest go first.")] = None,
    group: Annotated[str | None, typer.Option(help="One group, such as 12-0.", metavar="STEP-SLOT")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only rewards from this up.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Only rewards up to this.")] = None,
    flat: Annotated[bool | None, typer.Option(help="Only groups whose rewards are all equal, or only others.")] = None,
    unscored: Annotated[bool, typer.Option("--unscored", help="Only episodes with no reward.")] = False,
    drifted: Annotated[bool, typer.Option("--drifted", help="Only those that encoding again would change.")] = False,
    held_out: Annotated[bool, typer.Option("--held-out", help="The evaluations' samples, not training's.")] = False,
    limit: Annotated[int, typer.Option(min=0, help="Episodes to show; 0 is all.")] = 4,
    text: Annotated[bool, typer.Option("--text", help="Print the whole prompt as text, and no tokens.")] = False,
    whole: Annotated[bool, typer.Option("--whole", help="List each token of prompts and replies too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each episode.")] = False,
) -> None:
    """Print a run's episodes token by token."""
    episodes = verbatim.inspect(
        run,
        step=step,
        group=group,
        min_reward=min_reward,
        max_reward=max_reward,
        flat=flat,
        unscored=unscored,
        drifted=drifted,
        held_out=held_out,
        limit=limit,
    )
    from verbatim.commands.viewing.terminal import show

    if as_json:
        sys.stdout.writelines(json.dumps(asdict(episode)) + "\n" for episode in episodes)
    else:
        show(episodes, whole, text)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN")],
    out: Annotated[Path, typer.Argument(help="A new file.", metavar="OUT.jsonl")],
    step: Annotated[str | None, typer.Option(help="One, or a range such as 5:10. Else all.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only total rewards from this up.")] = None,
    at_least: Annotated[list[str] | None, typer.Option("--min", help="May be repeated.", metavar="REWARD=X")] = None,
    at_most: Annotated[list[str] | None, typer.Option("--max", help="May be repeated.", metavar="REWARD=X")] = None,
    keep: Annotated[list[str] | None, typer.Option(help="duplicates, truncated or endings. May be repeated.")] = None,
) -> None:
    """Write the episodes that pass a filter as rows for `verbatim sft`."""
    from verbatim.commands.viewing.export import bounds, show

    least, most = bounds(at_least or []), bounds(at_most or [])
    show(verbatim.export(run, out, step=step, min_reward=min_reward, at_least=least, at_most=most, keep=keep or []))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Runs' folders, to show side by side.", metavar="RUN...")],
    out: Annotated[Path, typer.Option("--out", "-o", help="It may replace an earlier report.")] = Path("report.html"),
    tokens: Annotated[int, typer.Option(min=0, help="About how many of the episodes' tokens it holds.")] = 300_000,
) -> None:
    """Write one HTML page with the runs' curves and episodes."""
    print(printable(f"wrote {verbatim.report(*runs, out=out, tokens=tokens)}"))


def main() -> None:
    if message := shadowed():
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
    from common.errors import VerbatimError

    try:
        app(prog_name="verbatim")
    except VerbatimError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(error.exit_status)
