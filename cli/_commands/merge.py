"""millpond merge: fold a LoRA adapter into a copy of its model."""

import json
from typing import Annotated

import typer

from .._advice import advising_flags
from .._options import ConfigOption, JsonOption
from .._terminal import byte_progress, one_line


def register(app: typer.Typer) -> None:
    app.command()(merge)


def merge(
    context: typer.Context,
    url: Annotated[str, typer.Argument(metavar="URL", help="The model's folder.")],
    adapter: Annotated[str, typer.Option(metavar="URL", help="The adapter's folder.")],
    output: Annotated[str, typer.Option(metavar="URL", help="A folder for the merged model.")],
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Of the result.  [default: the model's]")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model with an adapter merged in, as a folder that transformers loads."""
    from ...engine.models import merge_adapter

    with advising_flags(context), byte_progress("Reading weights") as progress:
        saved = merge_adapter(
            url, adapter=adapter, output=output, dtype=dtype, config=config, progress=progress
        )
    print(json.dumps({"output": saved}) if as_json else one_line(f"Saved the model in {saved}"))
