"""millpond embed: a vector for each record of a dataset."""

import json
from typing import Annotated

import typer

from .._advice import advising_flags
from .._options import ConfigOption, JsonOption
from .._terminal import one_line, record_progress
from .run import BudgetOption, DeviceOption


def register(app: typer.Typer) -> None:
    app.command()(embed)


def embed(
    context: typer.Context,
    url: Annotated[
        str, typer.Argument(metavar="URL", help="An encoder's folder: hf://, s3:// or a path.")
    ],
    data: Annotated[
        list[str], typer.Option(metavar="URL", help="A file, glob or folder. May be repeated.")
    ],
    output: Annotated[str, typer.Option(metavar="URL", help="A .npy or .parquet file to write.")],
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The text's field, if it cannot be told.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")] = None,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="The data's format, if it cannot be told.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Put this before each text.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this one of the model's prompts.")
    ] = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Give zeros to records that have no text.")
    ] = False,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Leave out records that are cut or broken.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output, or another unfinished run.")
    ] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Compute on this Dask cluster.")
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="URL", help="A LoRA adapter's folder.")
    ] = None,
    precision: Annotated[
        str, typer.Option(metavar="full|reduced", help="Reduced multiplies in 8-bit integers.")
    ] = "full",
    device: DeviceOption = "cpu",
    memory_budget: BudgetOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a vector for each record of a dataset. Run it again to resume."""
    from ...cache._settings import resolve_config
    from ...engine.models._embedding import ModelOptions, Source, embed_dataset

    settings = config and resolve_config(config, {})
    with advising_flags(context), record_progress("Embedding") as progress:
        done = embed_dataset(
            ModelOptions(url, adapter, precision, device, memory_budget, settings),
            Source(data, field, format, split, allow_missing, skip_damaged),
            output,
            prompt=prompt,
            prompt_name=prompt_name,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print(json.dumps(done._asdict()))
        return
    counts = {"done before": done.resumed_at, "empty": done.empty, "without text": done.missing}
    notes = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    summary = f"Wrote {done.records:,} vectors of width {done.width} to {done.output}"
    print(one_line(summary + f" ({notes})" * bool(notes)))
