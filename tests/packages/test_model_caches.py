"""The person's caches of models and data serve a cell after one question, and keep their tokens."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pysb_kernel import Session
from pysb_kernel.policy.choice import Surroundings
from pysb_kernel.policy.denial import Denial
from pysb_kernel.session.model_caches import offers
from tests.support.conformance import allowed
from tests.support.packages import Person, without_the_users_indexes

COMMIT = "a" * 40
LOAD = "from huggingface_hub import hf_hub_download as get\nopen(get('org/tiny', 'weights')).read()"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def fill_hub(hub):
    model = hub / "models--org--tiny"
    write(model / "blobs/0123", "weights")
    write(model / "refs/main", COMMIT)
    write(model / f".no_exist/{COMMIT}/adapter.json")
    (snapshot := model / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "weights").symlink_to("../../blobs/0123")
    return hub


@pytest.fixture
def environ(tmp_path):
    (tmp_path / "project").mkdir()
    environ = without_the_users_indexes(tmp_path)
    del environ["XDG_CACHE_HOME"]
    return environ


def files_in(folder):
    return {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}


def test_a_cached_model_loads_after_one_question_and_the_token_stays_closed(tmp_path, environ):
    hub = fill_hub(tmp_path / "home/.cache/huggingface/hub")
    write(hub.parent / "token", "hf_secret")
    person, before = Person("session"), files_in(hub)
    with Session(cwd=tmp_path / "project", environ=environ, ask=person) as session:
        allowed(session, "import huggingface_hub.file_download")
        assert not person.asked
        assert allowed(session, LOAD) == "weights"
        assert "EntryNotFound" in session.run("get('org/tiny', 'adapter.json')").error.ename
        assert [denial.rule for denial in person.take()] == [f"expose-ro={hub}"]

        person.answer = None
        assert allowed(session, "huggingface_hub.get_token()") is None
        assert session.run(f"open('{hub.parent}/token')").error.ename == "PermissionError"
        # A download has a place, beside that model and in it.
        download = """import pathlib
hub = pathlib.Path(huggingface_hub.constants.HF_HUB_CACHE)
(hub / 'models--org--new').mkdir(), (hub / 'models--org--tiny/blobs/4567').write_text('x')"""
        allowed(session, download)
    assert files_in(hub) == before


def test_a_program_is_offered_the_cache_and_a_child_process_too(tmp_path, environ):
    hub = fill_hub(tmp_path / "models/hub")
    environ["HF_HOME"] = str(hub.parent)
    child = LOAD.replace("open(", "print(open(") + ")"
    code = f"""import os, subprocess, sys
offline = dict(os.environ, HF_HUB_OFFLINE='1')
subprocess.run([sys.executable, '-c', {child!r}], capture_output=True, env=offline).stdout"""
    with Session(cwd=tmp_path / "project", environ=environ) as session:
        result = session.run(code)
        (denial,) = [denial for denial in result.denials if not denial.notice]
        assert (result.value, denial.rule) == (b"", f"expose-ro={hub}")
        session.accept(denial.id)
        shell = f"!cat ~/.cache/huggingface/hub/models--org--tiny/snapshots/{COMMIT}/weights"
        assert session.run(shell).stdout == "weights"
        assert allowed(session, code) == b"weights\n"


def test_a_cache_with_a_token_in_it_is_offered_by_the_model(tmp_path, environ):
    hub = fill_hub(tmp_path / "models")
    write(hub / "token", "hf_secret")
    environ |= {"HF_HOME": str(hub), "HF_HUB_CACHE": "$HF_HOME"}
    person = Person("session")
    with Session(cwd=tmp_path / "project", environ=environ, ask=person) as session:
        assert allowed(session, LOAD) == "weights"
    (denial,) = person.asked
    assert [choice.rules for choice in offers_for(denial.target, environ)] == [(denial.rule,)]
    assert denial.rule == f"expose-ro={hub}/models--org--tiny"
    assert not offers_for(f"{hub}/token", environ) and not offers_for(str(hub), environ)


@pytest.mark.parametrize("name", ["token", "stored_tokens"])
def test_a_token_that_no_setting_names_is_kept_out_too(tmp_path, environ, name):
    write((hub := fill_hub(tmp_path / "models")) / name, "hf_secret")
    environ["HF_HUB_CACHE"] = str(hub)
    (choice,) = offers_for(f"{hub}/models--org--tiny/refs/main", environ)
    assert choice.rules == (f"expose-ro={hub}/models--org--tiny",)


def test_a_link_cannot_pass_another_folder_off_as_a_cache(tmp_path, environ):
    write(key := tmp_path / "home/.ssh/key")
    (tmp_path / "home/nltk_data").symlink_to(key.parent)
    (choice,) = offers_for(str(key), environ)
    assert str(key.parent) in choice.label and choice.risk == "high"


def offers_for(path, environ):
    denial = Denial("id", "file", "read", path, "a", "os", f"expose-ro={path}", None, "", "high")
    return offers(denial, Surroundings("/", "/", environ["HOME"], environ))


def test_torch_finds_its_checkpoints_and_can_add_to_them(tmp_path, environ):
    """torch is too large for the tests. This has its `get_dir`, by which it finds all there."""
    write(tmp_path / "project/torch/__init__.py")
    write(
        tmp_path / "project/torch/hub.py",
        "import os\ndef get_dir(): return os.path.expanduser('~/.cache/torch/hub')",
    )
    write(tmp_path / "torch/hub/checkpoints/net.pth", "weights")
    environ["TORCH_HOME"] = str(tmp_path / "torch")
    code = """folder = torch.hub.get_dir() + '/checkpoints'
open(f'{folder}/new.pth', 'w').close()
open(f'{folder}/net.pth').read()"""
    person = Person("session")
    with Session(cwd=tmp_path / "project", environ=environ, ask=person) as session:
        allowed(session, "import torch.hub")
        assert not person.asked and allowed(session, code) == "weights"
    assert [denial.rule for denial in person.asked] == [f"expose-ro={tmp_path}/torch/hub"]
    assert os.listdir(tmp_path / "torch/hub/checkpoints") == ["net.pth"]


def test_nltk_finds_its_data_and_all_of_it_is_the_first_choice(tmp_path, environ):
    write(tmp_path / "corpus/corpora/stopwords/english", "the\n")
    environ["NLTK_DATA"] = str(tmp_path / "corpus")
    with Session(cwd=tmp_path / "project", environ=environ) as session:
        code = "import nltk; nltk.data.load('corpora/stopwords/english', format='text')"
        (denial,) = session.run(code).denials
        (choice,) = offers_for(denial.target, environ)
        assert choice.rules == (f"expose-ro={tmp_path}/corpus",)
        session.accept(denial.id)
        assert allowed(session, code) == "the\n"


@pytest.mark.slow
def test_a_real_model_of_the_hub_loads_with_no_network_and_one_question(tmp_path, environ):
    fetch = """from huggingface_hub import hf_hub_download
name = 'sentence-transformers/all-MiniLM-L6-v2'
files = [hf_hub_download(name, file) for file in ('tokenizer.json', 'model.safetensors')]
"""
    use = """import json, safetensors
ids = [json.load(open(files[0], 'rb'))['model']['vocab']['hello']]
with safetensors.safe_open(files[1], 'np') as model:
    found = ids, model.get_tensor('embeddings.word_embeddings.weight')[ids].sum().item()
"""
    own = {k: v for k, v in os.environ.items() if k != "HF_HUB_CACHE"}
    own["HF_HOME"] = str(Path(environ["HOME"], ".cache/huggingface"))
    program = [sys.executable, "-c", f"{fetch}{use}print(found)"]
    expected = subprocess.run(program, env=own, check=True, capture_output=True, text=True).stdout
    person = Person("session")
    with Session(cwd=tmp_path / "project", environ=environ, ask=person) as session:
        assert f"{allowed(session, f'{fetch}{use}found')}\n" == expected
    assert [denial.rule for denial in person.asked] == [f"expose-ro={own['HF_HOME']}/hub"]
