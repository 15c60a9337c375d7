"""huggingface_hub and transformers, unmodified, with HF_ENDPOINT at the proxy."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import HfApi, HfFileSystem, errors, get_hf_file_metadata, hf_hub_url

from tests.gateways.running import proxy_for

FILES = {"config.json": b"{}", "sub/a b.bin": bytes(range(256)) * 4096, "sub/deep/c": b"c"}
LOAD = """
import json, sys, transformers

def answer(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name)("one two", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model(tokens.input_ids).logits.tolist()

print(json.dumps([answer(name) for name in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def proxy(hub):
    for repo in ("team/plain", "datasets/team/rows", "other/closed", "part/ly", "fixed/model"):
        hub.commit(repo, FILES)
    hub.commit("fixed/model", {"config.json": b"first"}, branch="v1")
    prefixes = (
        "hf://team",
        "hf://datasets/team/rows",
        "hf://part/ly/sub/deep",
        "hf://fixed/model@v1",
    )
    settings = {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": hub.token, "MILLPOND_MAX_STALENESS": 0}
    with proxy_for(*prefixes, **settings) as proxy:
        yield proxy


@pytest.fixture
def api(proxy):
    return HfApi(endpoint=f"{proxy.base}/hf", token=False)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize(("repo", "kind"), [("team/plain", "model"), ("team/rows", "dataset")])
def test_a_second_user_s_snapshot_moves_nothing(api, hub, tmp_path, repo, kind):
    for user in ("first", "second"):
        hub.storage.log.clear()
        folder = api.snapshot_download(repo, repo_type=kind, cache_dir=tmp_path / user)
        assert contents(folder) == FILES
        assert Path(folder).name == hub.branches[f"{kind}s/{repo}".removeprefix("models/"), "main"]
    assert hub.storage.log == []


def test_files_are_listed_and_described(api):
    assert sorted(api.list_repo_files("team/plain")) == sorted(FILES)
    assert sorted(it.rfilename for it in api.model_info("team/plain").siblings) == sorted(FILES)
    assert {it.path for it in api.list_repo_tree("team/plain", "sub")} == {
        "sub/a b.bin",
        "sub/deep",
    }
    file, folder = api.get_paths_info("team/plain", ["config.json", "absent", "sub"])
    assert (file.size, file.blob_id, folder.path) == (2, hashlib.sha1(b"{}").hexdigest(), "sub")
    assert [it.name for it in api.list_repo_refs("team/plain").branches] == ["main"]
    fs = HfFileSystem(endpoint=api.endpoint, token=False, skip_instance_cache=True)
    assert fs.cat_file("datasets/team/rows/sub/a b.bin", 300, 303) == bytes([44, 45, 46])


def test_absence_is_told_in_the_hub_s_terms(api, tmp_path):
    with pytest.raises(errors.EntryNotFoundError):
        api.hf_hub_download("team/plain", "absent", cache_dir=tmp_path)
    assert list(tmp_path.rglob(".no_exist/*/absent"))
    with pytest.raises(errors.EntryNotFoundError):
        list(api.list_repo_tree("team/plain", "absent"))
    with pytest.raises(errors.RepositoryNotFoundError):
        api.hf_hub_download("team/absent", "config.json", cache_dir=tmp_path)
    with pytest.raises(errors.RepositoryNotFoundError, match="or revision"):
        api.model_info("team/plain", revision="0" * 40)


def test_a_download_keeps_to_its_commit_when_the_branch_moves(api, hub, proxy):
    commit = hub.commit("team/moving", {"weights": b"old"})
    found = get_hf_file_metadata(hf_hub_url("team/moving", "weights", endpoint=api.endpoint))
    assert (found.commit_hash, found.size) == (commit, 3)
    hub.commit("team/moving", {"weights": b"new"})
    assert proxy.ask(found.location.removeprefix(proxy.base)).body == b"old"
    assert proxy.ask("/hf/team/moving/resolve/main/weights").body == b"new"


def test_a_private_repository_is_read_with_the_proxy_s_token_which_stays_its_own(hub, proxy):
    hub.commit("team/private", {"file": b"private"})
    hub.private.add("team/private")
    reply = proxy.ask("/hf/team/private/resolve/main/file")
    assert reply.body == b"private"
    assert "s3cret" not in str(reply.headers) + proxy.log()


@pytest.mark.parametrize(
    "path",
    [
        "other/closed/resolve/main/config.json",
        "teams/plain/resolve/main/config.json",
        "spaces/team/plain/resolve/main/config.json",
        "datasets/team/plain/resolve/main/config.json",
        "api/models/other/closed",
        "api/models/team/../other/closed",
        "api/models/team/plain/tree/main/..%2F..%2F..%2F..%2Fother%2Fclosed",
        "api/models/team/plain/revision/..",
        "team/plain/resolve/main/../../../../other/closed/resolve/main/config.json",
        "team/plain/resolve/..%2F..%2F..%2Fother%2Fclosed%2Fresolve%2Fmain/config.json",
        "team/..%2Fother%2Fclosed/resolve/main/config.json",
        "api/whoami-v2",
        "api/models?author=team",
    ],
)
def test_other_repositories_are_refused_without_asking_the_hub(proxy, hub, path):
    hub.log.clear()
    assert proxy.ask(f"/hf/{path}").status in (400, 403, 404)
    assert hub.log == []


def test_a_prefix_may_name_one_folder_or_one_revision(api, proxy, tmp_path):
    assert contents(api.snapshot_download("part/ly", cache_dir=tmp_path)) == {"sub/deep/c": b"c"}
    assert proxy.ask("/hf/part/ly/resolve/main/config.json").status == 404
    assert api.get_paths_info("part/ly", ["config.json"]) == []
    fixed = api.snapshot_download("fixed/model", revision="v1", cache_dir=tmp_path)
    assert contents(fixed) == {"config.json": b"first"}
    assert proxy.ask("/hf/fixed/model/resolve/main/config.json").status == 403


def test_a_prefix_may_be_the_whole_hub_or_all_of_one_kind(hub, proxy):
    for prefix, status in (("hf://", 200), ("hf://datasets/", 403)):
        with proxy_for(prefix, HF_ENDPOINT=hub.endpoint) as wide:
            assert wide.ask("/hf/datasets/team/rows/resolve/main/config.json").body == b"{}"
            assert wide.ask("/hf/other/closed/resolve/main/config.json").status == status


@pytest.mark.parametrize("body", [b"", b"[", b'{"paths": [1]}', b'{"paths": [".."]}', b"[" * 10**5])
def test_a_garbled_question_about_paths_is_refused(proxy, body):
    path = "/hf/api/models/team/plain/paths-info/main"
    assert proxy.ask(path, "POST", body, Content_Type="application/json").status == 400


def answers(proxy, home, *names):
    variables = os.environ | {"HF_ENDPOINT": f"{proxy.base}/hf", "HF_HOME": str(home)}
    return json.loads(subprocess.check_output([sys.executable, "-c", LOAD, *names], env=variables))


def test_from_pretrained_loads_the_same_model(proxy, hub, tiny_model, tmp_path):
    hub.commit("team/tiny", contents(tiny_model))
    proxied, local = answers(proxy, tmp_path, "team/tiny", tiny_model)
    assert proxied == local


@pytest.mark.hub
def test_the_real_hub_s_tags_and_files_come_through(tmp_path):
    repo, name = "sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"
    with proxy_for(f"hf://{repo}") as proxy:
        endpoint = f"{proxy.base}/hf"
        ours = get_hf_file_metadata(hf_hub_url(repo, name, endpoint=endpoint))
        path = HfApi(endpoint=endpoint).hf_hub_download(repo, name, cache_dir=tmp_path)
    theirs = get_hf_file_metadata(hf_hub_url(repo, name))
    assert (ours.commit_hash, ours.size) == (theirs.commit_hash, theirs.size)
    assert ours.etag == hashlib.sha256(Path(path).read_bytes()).hexdigest()
