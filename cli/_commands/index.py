"""millpond index"""

import json
from typing import Annotated

import typer

from .._options import ConfigOption, JsonOption
from .._terminal import byte_progress


def register(app: typer.Typer) -> None:
    @app.command()
    def index(
        urls: Annotated[
            list[str], typer.Argument(metavar="URL...", help="Shards: files, globs or folders.")
        ],
        output: Annotated[str, typer.Option(metavar="URL", help="Where to write the index.")],
        format: Annotated[
            str | None, typer.Option(help="The shards' format, if it cannot be told.")
        ] = None,
        dtype: Annotated[str | None, typer.Option(help="The type of a flat file's tokens.")] = None,
        window: Annotated[int | None, typer.Option(help="Tokens to a sample.")] = None,
        stride: Annotated[
            int | None, typer.Option(help="Tokens from one sample to the next.")
        ] = None,
        split: Annotated[str | None, typer.Option(help="Index only this split.")] = None,
        scheduler: Annotated[
            str | None,
            typer.Option(metavar="ADDRESS", help="Read the shards on this Dask cluster."),
        ] = None,
        skip_damaged: Annotated[
            bool, typer.Option("--skip-damaged", help="Go on past records that are cut or broken.")
        ] = False,
        config: ConfigOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Index a dataset once, for every host and rank to open with index=URL."""
        from ...tensor_io.datasets import open_dataset

        data = open_dataset(
            urls,
            format=format,
            dtype=dtype,
            window=window,
            stride=stride,
            split=split,
            on_damage="skip" if skip_damaged else "raise",
            config=config,
        )
        with byte_progress("Indexing") as progress:
            data.save_index(output, scheduler=scheduler, progress=progress)
        if as_json:
            print(
                json.dumps(
                    {"shards": len(data.shards), "samples": len(data), "damaged": data.skipped}
                )
            )
        else:
            print(f"Indexed {len(data):,} samples in {len(data.shards):,} shards")
