"""`millpond inspect`: a checkpoint's tensors and totals, from its headers alone."""

import json
from collections import Counter
from typing import Annotated, Any

import typer

from .._options import ConfigOption, JsonOption, VariantOption
from .._terminal import one_line, print_table

_VALUE_WIDTH = 80


def register(app: typer.Typer) -> None:
    app.command()(inspect)


def inspect(
    url: Annotated[str, typer.Argument(help="A checkpoint file, index, prefix or folder.")],
    variant: VariantOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List a checkpoint's tensors, without fetching them."""
    from ...tensor_io import open_checkpoint
    from ...tensor_io.checkpoints._tools import summarize

    with open_checkpoint(url, config=config, variant=variant) as checkpoint:
        summary = summarize(checkpoint)
    if as_json:
        print(json.dumps(summary))
    else:
        _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    from ...cache._base import format_size

    rows, bytes_by_type = [("name", "dtype", "shape", "size")], Counter[str]()
    for name, tensor in summary["tensors"].items():
        kind = tensor["quantization"] or tensor["dtype"]
        bytes_by_type[kind] += tensor["bytes"]
        rows.append((name, kind, str(tensor["shape"]), format_size(tensor["bytes"])))
    print_table(rows, align="<<<>")
    if summary["metadata"]:
        print()
        values = [(key, _shortened(value)) for key, value in summary["metadata"].items()]
        print_table([("metadata", "value"), *values], align="<<")
    shares = ", ".join(f"{kind} {format_size(size)}" for kind, size in bytes_by_type.most_common())
    print(
        f"\n{summary['format']}: {summary['tensor_count']:,} tensors, "
        f"{summary['parameters']:,} parameters, {format_size(summary['bytes'])}"
        + (f" ({shares})" if len(bytes_by_type) > 1 else "")
    )


def _shortened(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = one_line(text[: 2 * _VALUE_WIDTH])
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."
