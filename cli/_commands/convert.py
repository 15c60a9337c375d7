"""`millpond convert`: any checkpoint, streamed into safetensors."""

import json
import sys
from typing import Annotated

import typer

from .._options import ConfigOption, JsonOption, VariantOption
from .._terminal import byte_progress, one_line


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    source: Annotated[str, typer.Argument(help="A checkpoint file, index, prefix or folder.")],
    target: Annotated[
        str,
        typer.Argument(
            help="A .safetensors file, or a folder, which also gets the model's other files."
        ),
    ],
    prefix: Annotated[
        str, typer.Option(help='Keep only names that start with this, and drop it: "state_dict.".')
    ] = "",
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave out the tensors that match. May be repeated."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Store floating-point tensors as this, such as bfloat16.")
    ] = None,
    max_shard_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Write shards of at most this, such as 5GB.")
    ] = None,
    variant: VariantOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rewrite a checkpoint as safetensors, one tensor at a time."""
    from ...cache._base import format_size
    from ...cache._settings import resolve_config
    from ...tensor_io.checkpoints._tools import convert_checkpoint

    with byte_progress("Converting") as progress:
        result = convert_checkpoint(
            source,
            target,
            config=resolve_config(config, {}),
            prefix=prefix,
            exclude=exclude or (),
            dtype=dtype,
            max_shard_bytes=max_shard_bytes,
            progress=progress,
            variant=variant,
        )
    if result.left_behind:
        note = f"did not copy {', '.join(result.left_behind):.500}"
        print(one_line(f"millpond: {note}; copy what you need of them"), file=sys.stderr)
    if as_json:
        print(json.dumps(result._asdict()))
        return
    copied = f", with {', '.join(result.copied)}" if result.copied else ""
    size = format_size(result.bytes)
    print(one_line(f"Wrote {result.tensor_count:,} tensors ({size}) to {result.url}{copied}"))
