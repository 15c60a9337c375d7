"""millpond run: generate text from a model at a URL."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._advice import advising_flags
from .._options import ConfigOption, JsonOption
from .._prompting import (
    STDIN,
    GenerationOption,
    SystemOption,
    TemplateOption,
    ToolsOption,
    named_values,
    read_text,
    template_options,
)
from .._terminal import byte_progress, printable

if TYPE_CHECKING:
    from ...engine.models import Model

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="URL", help="A model's folder or GGUF file: hf://, s3://, https:// or a path."
    ),
]
DeviceOption = Annotated[str, typer.Option(metavar="NAME", help="Where to compute.")]
BudgetOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Keep this much in memory, and stream the other weights."),
]
AdapterOption = Annotated[str | None, typer.Option(metavar="URL", help="A LoRA adapter's folder.")]
PrecisionOption = Annotated[
    str, typer.Option(metavar="full|reduced", help="Reduced rounds what goes into products.")
]
TemperatureOption = Annotated[float, typer.Option(help="Above 0, sample; 0 is greedy.")]
TopKOption = Annotated[int | None, typer.Option(help="Sample from the K likeliest tokens.")]
TopPOption = Annotated[
    float | None, typer.Option(help="Sample from the likeliest tokens that add up to P.")
]
SeedOption = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]


def register(app: typer.Typer) -> None:
    app.command()(run)


def run(
    context: typer.Context,
    url: ModelArgument,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            "--prompt",
            metavar="TEXT",
            help="What to answer or continue. Repeatable.  [default: all of stdin]",
        ),
    ] = None,
    prompt_files: Annotated[
        list[Path] | None,
        typer.Option(
            "--prompt-file", metavar="FILE", help="A prompt's file, or - for stdin. Repeatable."
        ),
    ] = None,
    system: SystemOption = None,
    tools: ToolsOption = None,
    template_option: TemplateOption = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not use the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: TemperatureOption = 0.0,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = None,
    generation_config: GenerationOption = None,
    adapter: AdapterOption = None,
    batch_size: Annotated[int, typer.Option(help="The most prompts to decode at once.")] = 16,
    precision: PrecisionOption = "full",
    device: DeviceOption = "cpu",
    memory_budget: BudgetOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate text from a model, fetching its weights through the cache."""
    prompts = _read_prompts(prompts or [], prompt_files or [])
    options, started = template_options(template_option, tools), time.perf_counter()
    from ...engine.models import load_model
    from ...engine.models._budget import CommandBudget
    from ...engine.models._text import encode_prompt, stop_tokens_of

    flags = advising_flags(context, template_options="--template-option")
    with flags, byte_progress("Loading weights") as progress:
        model = load_model(
            url,
            device=device,
            memory_budget=memory_budget and CommandBudget(memory_budget),
            config=config,
            adapter=adapter,
            precision=precision,
            progress=progress,
            generation_config=named_values(generation_config, "--generation-config"),
        )
        try:
            stops = stop_tokens_of(model)
            pairs = model.generate_batch(
                [
                    encode_prompt(model, prompt, system=system, raw=raw, options=options)
                    for prompt in prompts
                ],
                max_tokens,
                temperature,
                top_k=top_k,
                top_p=top_p,
                seed=seed,
                stop_tokens=stops,
                batch_size=batch_size,
            )
            replies = _Replies(pairs, len(prompts))
            replies.take()  # the bar stays until the weights have all been read
        except BaseException:
            model.close()
            raise

    with model:
        if not as_json:
            for index in range(len(prompts)):
                if len(prompts) > 1:
                    print("\n" * bool(index) + f"==> prompt {index + 1} <==")
                words = replies.follow(index, max_tokens, stops)
                _print_stream(model.tokenizer.decode_stream(words))
            return
        replies.finish()
    for tokens, times in zip(replies.tokens, replies.times, strict=True):
        print(json.dumps(describe_reply(model, tokens, times, stops=stops, started=started)))


def _read_prompts(typed: list[str], files: list[Path]) -> list[str]:
    if typed or files:
        return [*typed, *map(read_text, files)]
    if sys.stdin is None or sys.stdin.isatty() or not (piped := read_text(STDIN)):
        raise typer.BadParameter("give --prompt or --prompt-file, or pipe a prompt to stdin")
    return [piped]


def describe_reply(
    model: "Model", tokens: list[int], times: list[float], *, stops: set[int], started: float
) -> dict[str, Any]:
    return {
        "text": model.tokenizer.decode(token for token in tokens if token not in stops),
        "token_ids": tokens,
        "seconds_to_first_token": times[0] - started if tokens else None,
        "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 0.0,
    }


class _Replies:
    """Sorts a batch's tokens by prompt, as they are asked for."""

    def __init__(self, pairs: Iterator[tuple[int, int]], count: int) -> None:
        self._pairs = pairs
        self.tokens: list[list[int]] = [[] for _ in range(count)]
        self.times: list[list[float]] = [[] for _ in range(count)]

    def follow(self, index: int, limit: int, stops: set[int]) -> Iterator[int]:
        """One reply's tokens, short of its stop token."""
        tokens = self.tokens[index]
        for position in range(limit):
            while position == len(tokens):
                if not self.take():
                    return
            if tokens[position] in stops:
                return
            yield tokens[position]

    def finish(self) -> None:
        while self.take():
            pass

    def take(self) -> bool:
        if pair := next(self._pairs, None):
            self.tokens[pair[0]].append(pair[1])
            self.times[pair[0]].append(time.perf_counter())
        return pair is not None


def _print_stream(pieces: Iterable[str]) -> None:
    show = printable if sys.stdout.isatty() else str
    try:
        for piece in pieces:
            print(show(piece), end="", flush=True)
    finally:
        print()
