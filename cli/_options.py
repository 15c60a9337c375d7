"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Read settings from this TOML file.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
VariantOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of a folder's weights, this variant: fp16.")
]
IncludeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Of a folder, only the names that match. Repeatable."),
]
ExcludeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Leave out the names that match. Repeatable."),
]
