import re
from pathlib import Path
from typing import Annotated

import typer

from .._logs import log_to_stderr
from .._options import ConfigOption

_TOKEN = re.compile(rb"[!-~]{1,1024}")


def register(app: typer.Typer) -> None:
    app.command()(proxy)


def proxy(
    prefixes: Annotated[
        list[str],
        typer.Argument(metavar="PREFIX...", help="Buckets, folders or repositories to serve."),
    ],
    host: Annotated[
        str, typer.Option(metavar="H", help="Listen here. Off loopback, a token is needed.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")
    ] = 7663,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require the token in this file.")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Serve the cache to S3, HTTP and Hub clients."""
    from ...cache._settings import resolve_config
    from ...fs._gateways.proxy import serve

    log_to_stderr("millpond.proxy")
    serve(
        prefixes,
        config=resolve_config(config, {}),
        host=host,
        port=port,
        token=_read_token(token_file) if token_file else None,
        on_ready=lambda base: print(base, flush=True),
    )


def _read_token(path: Path) -> str:
    try:
        with path.open("rb") as file:
            token = file.read(4096).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}; check --token-file") from None
    if not _TOKEN.fullmatch(token):
        raise ValueError(
            f"{path} must hold one word of 1 to 1,024 ASCII characters; "
            "make one with `openssl rand -hex 32`"
        )
    return token.decode()
