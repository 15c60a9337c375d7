"""Keeps credentials out of names, messages and the cache folder."""

import re
from urllib.parse import parse_qsl

_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_SECRET_FIELD = re.compile(r"(?i)\b(AccountKey|SharedAccessSignature|Bearer)([= ])[^;\s'\"]+")

# A family's parameters are dropped only beside its signature: alone, "expires" or "sp" may well
# select content.
_SIGNATURE_FAMILIES = {
    "x-amz-signature": "x-amz-(algorithm|credential|date|expires|signedheaders|security-token)",
    "x-goog-signature": "x-goog-(algorithm|credential|date|expires|signedheaders)",
    "signature": "awsaccesskeyid|googleaccessid|key-pair-id|policy|expires|x-amz-security-token",
    "sig": "sv|ss|srt|sr|sp|st|se|si|sip|spr|sdd|ses|skoid|sktid|skt|ske|sks|skv|saoid|suoid|scid",
}


def redact(text: str) -> str:
    """Text from a library, which may quote URLs and options."""
    return _SECRET_FIELD.sub(r"\1\2...", _QUERY.sub("", _USERINFO.sub("", text)))


def public_url(url: str) -> str:
    """The URL without its user, password, query and fragment."""
    return _USERINFO.sub("", re.split("[?#]", url, maxsplit=1)[0], count=1)


def content_query(query: str) -> list[tuple[str, str]]:
    """The parameters that may select content: all but those of a signature, which rotates."""
    parameters = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    names = {name.lower() for name, _ in parameters}
    signing = "|".join(
        f"{marker}|{family}" for marker, family in _SIGNATURE_FAMILIES.items() if marker in names
    )
    return [pair for pair in parameters if not (signing and re.fullmatch(signing, pair[0].lower()))]
