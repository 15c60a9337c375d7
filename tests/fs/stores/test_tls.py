"""Each store behind a certificate from a private authority."""

import datetime
import ssl
import time

import pytest
import trustme
from azure.core.credentials import AccessToken
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.reading import BLOCK, cached, noise
from tests.support.web import Site, running

DATA = noise(3 * BLOCK)


def lax_authority():
    """As plain `openssl req -x509` makes it: with no key usage, which strict checks demand."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=tests"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
    builder = builder.add_extension(
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False
    )
    pem = serialization.Encoding.PEM
    return trustme.CA.from_pem(
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


class Authority:
    def __init__(self, folder, ca):
        self.ca, self.file = ca, str(folder / "ca.pem")
        ca.cert_pem.write_to_path(self.file)

    def server(self, name="127.0.0.1"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(name).configure_cert(context)
        return context


@pytest.fixture
def authority(request, tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    return Authority(tmp_path, getattr(request, "param", trustme.CA)())


@pytest.fixture(params=["s3", "gcs", "azure", "hub", "hub bucket", "https"])
def reader_behind(request, start):
    """Starts a store with a server's context, and gives a function that lists and reads it."""

    def reader_behind(context):
        store = start("s3" if request.param == "https" else request.param, context)
        store.put("a", DATA)
        if request.param == "https":
            return lambda: cached("https").cat(store.url("bucket/a"))
        return lambda: store.ours().cat(store.ours().ls(store.root, detail=False)[0])

    return reader_behind


@pytest.mark.parametrize("authority", [trustme.CA, lax_authority], indirect=True)
def test_a_private_authority_is_trusted_once_it_is_named(reader_behind, authority, monkeypatch):
    read = reader_behind(authority.server())
    with pytest.raises(OSError, match=r"certificate.*SSL_CERT_FILE"):
        read()
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    assert read() == DATA


def test_a_certificate_for_another_host_is_refused(reader_behind, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    with pytest.raises(OSError, match="certificate"):
        reader_behind(authority.server("other.test"))()


@pytest.mark.parametrize("way", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "file", "verify", "off"])
def test_each_way_in_which_s3fs_is_told_what_to_trust(start, authority, way, tmp_path, monkeypatch):
    s3, options = start("s3", authority.server()), {}
    s3.put("a", DATA)
    if way == "file":
        (tmp_path / "config").write_text(f"[default]\nca_bundle = {authority.file}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    elif way in ("verify", "off"):
        options = {"client_kwargs": {"verify": way == "verify" and authority.file}}
    else:
        monkeypatch.setenv(way, authority.file)
    assert s3.ours(options).cat("bucket/a") == s3.theirs(**options).cat("bucket/a") == DATA


def test_s3_is_shown_a_client_certificate(start, authority, tmp_path):
    context = authority.server()
    context.verify_mode = ssl.CERT_REQUIRED
    authority.ca.configure_trust(context)
    authority.ca.issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me")
    s3 = start("s3", context)
    s3.put("a", DATA)
    options = {"client_kwargs": {"verify": authority.file}}
    options["config_kwargs"] = {"client_cert": str(tmp_path / "me")}
    assert s3.ours(options).cat("bucket/a") == DATA


@pytest.mark.parametrize("way", ["context", "off"])
def test_the_ssl_option_of_fsspecs_http_client(authority, way):
    option = way == "context" and ssl.create_default_context(cafile=authority.file)
    with running(Site(), authority.server()) as site:
        site.put("a", DATA)
        assert cached("https", {"ssl": option}).cat(site.url("a")) == DATA


class Tokens:
    """An Azure credential whose tokens name their tenant."""

    issued = 0

    async def get_token(self, scope, tenant_id="home"):
        self.issued += 1
        return AccessToken(f"{tenant_id}:{scope}", int(time.time()) + 3600)

    async def close(self):
        pass


def test_an_azure_token_is_reused_and_follows_the_accounts_tenant(start, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    azure, tokens = start("azure", authority.server()), Tokens()
    azure.put("a", DATA)
    challenge = "Bearer authorization_uri=https://login.test/guest/oauth2/authorize"
    right = "Bearer guest:https://storage.azure.com/.default"
    azure.intercept = lambda it: (
        it.headers["Authorization"] != right and (401, {"WWW-Authenticate": challenge}, b"")
    )
    host = f"{azure.endpoint.removeprefix('https://')}/tests"
    fs = cached("az", {"account_name": "tests", "account_host": host, "credential": tokens})
    assert (fs.cat("bucket/a"), fs.ls("bucket", detail=False)) == (DATA, ["bucket/a"])
    assert tokens.issued == 2
