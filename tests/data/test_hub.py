import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from tests.data.support import read, write_jsonl
from trainer.config import TrainerConfig
from trainer.data.hub import check_model, hub_origin, locate_files, locate_model, read_model_config
from trainer.data.hub_data import read_dataset
from trainer.errors import InputError
from trainer.inputs.setup import model_folder


@pytest.fixture
def hub(monkeypatch):
    """A hub on loopback, which answers with the error that the repository's name spells."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            code = self.path.split("/resolve")[0].rpartition("/")[2]
            self.send_response({"GatedRepo": 403, "Down": 503}.get(code, 404))
            self.send_header("X-Error-Code", code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            constants.ENDPOINT, f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RepoNotFound", "check the spelling"),
        ("GatedRepo", "is gated"),
        ("EntryNotFound", "no config.json"),
        ("Down", "did not serve"),
    ],
)
def test_the_hub_is_asked_once_and_its_answer_explained(hub, name, message):
    with pytest.raises(InputError, match=f"model.path: .*{message}"):
        check_model(f"someone/{name}", "model.path")


def test_a_revision_is_looked_for_on_the_hub_only(hub, tmp_path):
    with pytest.raises(InputError, match="has no branch, tag or commit `refs/pr/1`"):
        check_model("someone/RevisionNotFound@refs/pr/1", "model.path")
    with pytest.raises(InputError, match="only a model on the hub has a revision"):
        check_model(f"{tmp_path}@main", "model.path")


def test_each_revision_has_its_own_folder_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repo, commits = tmp_path / "models--someone--model", {"main": "a" * 40, "v1": "b" * 40}
    (repo / "refs").mkdir(parents=True)
    for revision, commit in commits.items():
        (repo / "refs" / revision).write_text(commit)
        (repo / "snapshots" / commit).mkdir(parents=True)
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            (repo / "snapshots" / commit / file).touch()
    for revision, commit in [(None, "a" * 40), ("v1", "b" * 40), ("b" * 40, "b" * 40)]:
        config = TrainerConfig(model={"path": "someone/model", "revision": revision})
        assert hub_origin(model_folder(config)) == ("someone/model", commit)


def test_only_what_is_needed_is_downloaded_and_only_once(tmp_path, monkeypatch):
    names = "config.json tokenizer.json model.safetensors pytorch_model.bin onnx/config.json"
    names, fetched = [*names.split(), "adapter_config.json", "adapter_model.bin"], []
    tree = [{"type": "file", "path": n, "rfilename": n, "size": 2, "oid": "b" * 40} for n in names]

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self, body=b"{}"):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", sha1(self.path.encode()).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()

        def do_GET(self):
            reply = (
                tree if "/tree/" in self.path else {"id": "a/b", "sha": "a" * 40, "siblings": tree}
            )
            if "/resolve/" in self.path:
                fetched.append(self.path.split("/", 5)[5])
            body = json.dumps({} if "/resolve/" in self.path else reply).encode()
            self.do_HEAD(body)
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert read_model_config("a/b", "model.path") == {} and fetched == ["config.json"]
        folder = locate_model("a/b", "model.path")
        assert locate_files("a/b", "model.adapter", names[-2], names[-1:]) == folder
        server.shutdown()
    assert sorted(fetched) == sorted({*names} - {"pytorch_model.bin", "onnx/config.json"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_model("a/b", "") == locate_files("a/b", "", names[-2], names[-1:]) == folder


def test_offline_says_so(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        check_model("someone/model", "model.path")
    with pytest.raises(InputError, match=r"data.train: .*HF_HUB_OFFLINE"):
        read("someone/set:main")
    with pytest.raises(InputError, match=r"data/missing.csv does not exist"):
        read("data/missing.csv")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no config.json"),
        (["adapter_config.json"], "only a LoRA adapter"),
        (["config.json", "model-00001-of-00002.safetensors"], "lacks its weights"),
    ],
)
def test_a_folder_that_is_no_model(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        check_model(str(tmp_path), "model.path")


@pytest.mark.parametrize(
    ("index", "shards"),
    [
        ("model.safetensors", [f"model-0000{n}-of-00002.safetensors" for n in range(3)]),
        ("model.safetensors", ["model.safetensors-00001-of-00001.safetensors"]),
        ("model.safetensors", ["layers-0.safetensors", "outside.safetensors"]),
        ("pytorch_model.bin", [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]),
    ],
)
def test_shards_are_whatever_the_index_names(tmp_path, monkeypatch, index, shards):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cache, commit = tmp_path / "models--someone--model", "a" * 40
    folder = cache / "snapshots" / commit
    folder.mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    for name in ["config.json", "tokenizer.json", "stray-00001-of-00009.safetensors", *shards]:
        (folder / name).touch()
    (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    assert check_model(str(folder), "model.path") == folder
    assert check_model("someone/model", "model.path") == folder

    (folder / shards[0]).unlink()
    with pytest.raises(InputError, match="lacks its weights"):
        check_model(str(folder), "model.path")
    with pytest.raises(InputError, match="nor a downloaded model"):
        check_model("someone/model", "model.path")
    (folder / f"{index}.index.json").write_text('{"weight_m')
    with pytest.raises(InputError, match="is damaged"):
        check_model(str(folder), "model.path")


def test_the_datasets_library_gives_splits_and_subsets(tmp_path, monkeypatch):
    """A folder with a data set card goes through the same loader as a name on the hub."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {s}\n  data_dir: {s}\n" for s in ("main", "hard")
    )
    for subset in ("main", "hard"):
        (tmp_path / "set" / subset).mkdir(parents=True)
        for split in ("train", "test"):
            write_jsonl(
                tmp_path / "set" / subset / f"{split}.jsonl", [{"question": f"{subset} {split}"}]
            )
    (tmp_path / "set" / "README.md").write_text(card + "---\n")

    def questions(suffix):
        parts = read_dataset(
            f"{tmp_path / 'set'}{suffix}", "data.train", {"train": ["train"], "test": ["test"]}
        )
        return {split: [row.fields["question"] for row in rows] for split, _, rows in parts}

    assert questions(":hard") == {"train": ["hard train"], "test": ["hard test"]}
    assert questions(":main@test") == {"train": ["main test"]}
    with pytest.raises(InputError, match="has no `dev` split"):
        questions(":main@dev")
    with pytest.raises(InputError, match="a subset is named as"):
        questions("")
