"""millpond run: generate text from a model at a URL."""

import itertools
import json
import sys
import time
from collections.abc import Iterable
from typing import Annotated

import typer

from .._options import ConfigOption, JsonOption
from .._terminal import byte_progress, printable

ModelArgument = Annotated[
    str, typer.Argument(metavar="URL", help="A model's folder: hf://, s3://, https:// or a path.")
]
DeviceOption = Annotated[str, typer.Option(metavar="NAME", help="Where to compute.")]
BudgetOption = Annotated[str | None, typer.Option(metavar="SIZE", hidden=True)]


def register(app: typer.Typer) -> None:
    app.command()(run)


def run(
    url: ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer or continue.")],
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message for a chat model.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not use the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="Above 0, sample; 0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that add up to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="URL", help="A LoRA adapter's folder.")
    ] = None,
    device: DeviceOption = "cpu",
    memory_budget: BudgetOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Generate text from a model, fetching its weights through the cache."""
    started = time.perf_counter()
    from ...engine.models import load_model
    from ...engine.models._prompts import encode_prompt, stop_tokens_of

    with byte_progress("Loading weights") as progress:
        model = load_model(
            url,
            device=device,
            memory_budget=memory_budget,
            config=config,
            adapter=adapter,
            progress=progress,
        )
        try:
            stops = stop_tokens_of(model)
            tokens = model.generate(
                encode_prompt(model, prompt, system=system, raw=raw),
                max_tokens,
                temperature,
                top_k=top_k,
                top_p=top_p,
                seed=seed,
                stop_tokens=stops,
            )
            first = list(itertools.islice(tokens, 1))
        except BaseException:
            model.close()
            raise
        first_at = time.perf_counter()

    with model:
        if not as_json:
            words = (token for token in itertools.chain(first, tokens) if token not in stops)
            _print_stream(model.tokenizer.decode_stream(words))
            return
        later = list(tokens)
        seconds = time.perf_counter() - first_at
    result = {
        "text": model.tokenizer.decode(token for token in first + later if token not in stops),
        "token_ids": first + later,
        "seconds_to_first_token": first_at - started if first else None,
        "tokens_per_second": len(later) / seconds if later else 0.0,
    }
    print(json.dumps(result))


def _print_stream(pieces: Iterable[str]) -> None:
    show = printable if sys.stdout.isatty() else str
    try:
        for piece in pieces:
            print(show(piece), end="", flush=True)
    finally:
        print()
