"""hf:// against a mock of the Hub, and with --hub against the Hub itself."""

import hashlib
import json

import fsspec
import pytest
from huggingface_hub import HfFileSystem, constants

from millpond.fs import local_path
from millpond.fs._access import open_store
from millpond.fs._stores import transport
from tests.support.reading import BLOCK, cached, contents, in_new_process, noise
from tests.support.web import Hub, refusing, running

FILES = {"config.json": b"{}", "weights": noise(5 * BLOCK), "sub/a b#.txt": b"a", "sub/x/y": b""}
FILES |= {"README.md": b"# A model"}


@pytest.fixture
def hub(site, monkeypatch, tmp_path):
    with running(Hub(site)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        hub.first = hub.commit("org/m", FILES)
        yield hub


@pytest.mark.parametrize("repo", ["org/m", "datasets/org/d", "spaces/org/s"])
def test_listings_agree_with_the_hubs_own_filesystem(hub, repo):
    hub.commit(repo, FILES)
    fs, bare = cached("hf"), HfFileSystem(endpoint=hub.endpoint, skip_instance_cache=True)
    bare._repo_and_revision_exist = lambda *_: (True, None)  # an API that the mock lacks
    for path in (repo, f"{repo}/sub", f"{repo}@main/sub"):
        assert sorted(fs.ls(path, detail=False)) == sorted(bare.ls(path, detail=False))
        bare.invalidate_cache()  # or it searches only the folders that it has seen
        assert fs.find(path) == bare.find(path)
    assert fs.glob(f"hf://{repo}/*/*.txt") == [f"{repo}/sub/a b#.txt"]
    assert fs.info(f"{repo}/weights")["blob_id"] == bare.info(f"{repo}/weights")["blob_id"]
    assert fs.ls(f"{repo}/weights", detail=False) == [f"{repo}/weights"]
    assert [fs.exists(f"{repo}/{name}") for name in ("sub", "no", "no/no")] == [True, False, False]
    assert contents(local_path(f"hf://{repo}")) == FILES
    for prefix in ("millpond::", "millpond+"):
        with fsspec.open(f"{prefix}hf://{repo}@main/sub/a b#.txt") as file:
            assert file.read() == b"a"


@pytest.mark.parametrize(("branch", "spelled"), [("v/1", "v%2F1"), ("refs/pr/7", "refs/pr/7")])
def test_other_revisions(hub, branch, spelled):
    hub.commit("org/m", {"config.json": b"other"}, branch)
    assert cached("hf").cat(f"org/m@{spelled}/config.json") == b"other"


def test_a_branch_is_one_commit_until_the_limit_and_only_changes_are_fetched(hub, wait):
    store, folder = open_store("hf://org/m")
    fs, snapshot = cached("hf"), cached("hf").snapshot("hf://org/m")
    assert folder == f"org/m@{hub.first}"
    assert fs.cat("org/m/weights") == FILES["weights"]
    hub.commit("org/m", FILES | {"config.json": b"[]"})
    assert fs.cat("org/m/config.json") == b"{}"
    wait(61)
    hub.storage.log.clear()
    assert (fs.cat("org/m/weights"), hub.storage.log) == (FILES["weights"], [])
    assert fs.cat("org/m/config.json") == b"[]"
    assert store.open(f"{folder}/config.json").read(0, 9) == b"{}"
    assert snapshot.cat("org/m/config.json") == b"{}"


def test_a_commit_is_never_asked_about_again(hub, wait):
    path = f"org/m@{hub.first}/config.json"
    cached("hf").cat(path)
    hub.log.clear()
    wait(10**6)
    assert (cached("hf", max_staleness=0).cat(path), hub.log) == (b"{}", [])


def test_a_signed_address_is_reused_until_it_expires(hub):
    fs = cached("hf")
    fs.cat_file("org/m/weights", 0, 1)
    hub.log.clear()
    fs.cat_file("org/m/weights", BLOCK, BLOCK + 1)
    assert hub.log == []
    hub.storage.intercept = lambda _: not hub.log and (403, {}, b"")
    assert fs.cat("org/m/weights") == FILES["weights"]


@pytest.mark.parametrize("kind", ["gated", "private"])
def test_a_token_opens_a_closed_repository_and_goes_nowhere_else(hub, monkeypatch, cache_dir, kind):
    getattr(hub, kind).add("org/m")
    for path in ("org/m/config.json", f"org/m@{hub.first}/config.json"):
        for token in (None, "hf_another"):
            with pytest.raises(OSError, match=r"hf://org/m.*set HF_TOKEN"):
                cached("hf", {"token": token}).cat(path)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert cached("hf").cat("org/m/config.json") == b"{}"
    assert not any("Authorization" in request.headers for request in hub.storage.log)
    assert not any(b"s3cret" in data for data in contents(cache_dir).values())


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://org/none", "hf://org/none was not found"),
        ("hf://org/m@typo", "hf://org/m@typo was not found"),
        ("hf://org/m/none", "/none does not exist"),
        ("hf://gpt2", "write hf://OWNER/NAME|hf://gpt2 does not exist"),
    ],
)
def test_what_is_missing_is_named(hub, url, message):
    with pytest.raises(FileNotFoundError, match=message):
        local_path(url)


def test_a_repository_that_went_private_stays_closed_in_an_outage(hub, wait, quick_retries):
    fs = cached("hf", stale_on_error=True)
    fs.cat("org/m/config.json")
    hub.private.add("org/m")
    wait(61)
    assert not fs.exists("org/m/config.json")
    hub.intercept = refusing(503)
    with pytest.raises(ConnectionError):
        fs.cat("org/m/config.json")


def test_the_hubs_offline_variable_is_heeded(hub, wait, monkeypatch):
    path = local_path("hf://org/m")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.log.clear()
    wait(61)
    assert (local_path("hf://org/m"), hub.log) == (path, [])


def test_a_cold_open_without_a_token_does_not_import_the_hubs_http_client(hub):
    code = """if True:
        import sys
        from millpond.fs import local_path
        local_path("hf://org/m")
        print("huggingface_hub.utils" in sys.modules)
    """
    assert in_new_process(code) == "False" and hub.log


def test_a_warm_open_does_not_import_the_hubs_client(hub):
    local_path("hf://org/m")
    hub.log.clear()
    code = """if True:
        import sys
        from millpond.fs import local_path
        local_path("hf://org/m")
        print({"huggingface_hub", "aiohttp", "urllib3"} & sys.modules.keys())
    """
    assert (in_new_process(code), hub.log) == ("set()", [])


def test_an_unreachable_hub_is_one_line(hub, millpond):
    hub.intercept = refusing(503)
    done = millpond("fetch", f"hf://org/m@{hub.first}")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "hf://org/m" in line and "check the network" in line


def test_a_long_download_timeout_does_not_delay_the_repeat_of_a_stalled_reply(
    hub, site, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 3600)
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.3)
    first = iter([True])

    def stop_midway(request):
        status, headers, body = site.answer(request)
        sent = len(body) // 2 if request.method == "GET" and next(first, False) else len(body)
        return status, headers | {"Content-Length": len(body)}, body[:sent]

    site.intercept, fs = stop_midway, cached("hf")
    assert fs.cat("org/m/weights") == FILES["weights"]
    assert fs.stats().retries >= 1


@pytest.mark.hub
def test_the_real_hub():
    fs, repo = cached("hf"), "distilbert/distilgpt2"
    data = fs.cat(f"{repo}/config.json")
    assert json.loads(data)["model_type"] == "gpt2"
    git_name = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    assert fs.info(f"{repo}/config.json")["blob_id"] == git_name
    assert fs.cat_file(f"{repo}/model.safetensors", 8, 10) == b'{"'
    assert not fs.exists(f"{repo}/no/such.file")


def test_the_revision_keyword_reads_that_revision_through_the_cache(hub):
    hub.commit("org/m", {"config.json": b"other"}, "v/1")
    path = "org/m/config.json"
    for fs in (cached("hf"), cached("hf", offline=True)):
        assert fs.open(path, revision="v/1").read() == b"other"
        assert fs.cat_file(path, 1, 3, revision="v/1") == b"th"
        assert fs.info(path, revision="v/1")["size"] == 5
        assert not fs.exists("org/m/weights", revision="v/1")
        assert fs.cat_file(path) == b"{}"
