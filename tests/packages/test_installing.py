"""`%pip` and its kin in real workers, against an index on loopback."""

import hashlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from pysb_kernel import Session
from pysb_kernel.store.packages import Layer
from tests.support.conformance import allowed, environment_for
from tests.support.packages import (
    PASSWORD,
    Person,
    logins_seen,
    package_index,
    source_archive,
    source_tree,
    wheel,
    without_the_users_indexes,
)

#: Under the other providers, the installer does not even see what it has no rule for.
NOTHING_HIDDEN = environment_for("landlock")
#: A build that damages its copy of the layer.
VANDAL = """
import glob, os
for path in glob.glob(os.path.expanduser('~/.cache/prefix/lib/*/site-packages/base.py')):
    open(path, 'r+').write('damaged')
    print('did damage', flush=True)
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root, person = tmp_path_factory.mktemp("packages"), Person()
    (folder := root / "project").mkdir()
    environ = without_the_users_indexes(root)
    with package_index(root) as index:
        (settings := root / "pip.conf").write_text(
            f"[global]\nindex-url = http://ada:{PASSWORD}@{index.host}/simple\n"
        )
        environ["PIP_CONFIG_FILE"] = str(settings)
        index.publish(*wheel("base"))

        def start(**options):
            return Session(**{"cwd": folder, "environ": environ, "ask": person} | options)

        with start() as session:
            first = session.run("%pip install base")
            layer = Layer.of(folder, environ)
            yield SimpleNamespace(**locals())


@pytest.fixture(autouse=True)
def a_willing_person(world):
    world.person.answer, world.person.asked = "once", []


def version_in(session, name):
    return allowed(session, f"import {name}; {name}.VERSION")


def content_of(layer):
    return {p: p.read_bytes() for p in Path(layer.served).rglob("*") if p.is_file()}


def test_the_hosts_index_gets_its_password_and_no_worker_does(world):
    assert "Successfully installed base-1.0" in world.first.stdout, world.first
    assert logins_seen(world.index) == {f"ada:{PASSWORD}"}
    # The build fails with all that it knows, backwards, so that no masking would hide it.
    spy = "import os; raise SystemExit(repr(dict(os.environ))[::-1])"
    world.index.publish(*source_archive("spy", spy))
    said = world.session.run("%env PLANTED=by a cell\n%pip install spy").stdout
    known = "".join(said.split())[::-1]
    assert "ada:pysb-secret-" in known and PASSWORD not in known and "PLANTED':" not in known
    assert PASSWORD not in world.person.asked[0].message + world.first.stdout


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("by_uv", "import sys\n!uv pip install --python {sys.executable} by_uv"),
        ("by_shell", "%%bash\npip install -q by_shell"),
        ("by_module", "import sys\n!{sys.executable} -m pip install by_module"),
    ],
)
def test_each_way_to_start_pip_asks_once_and_lasts(world, name, code):
    file, data = wheel(name)
    world.index.publish(file, data)
    (page := world.root / "simple" / name).rename(page.with_name(name.replace("_", "-")))
    result = world.session.run(code)
    assert not result.denials and [one.target for one in world.person.asked] == [name], result
    assert f"{name}==1.0" in world.layer.packages()
    assert version_in(world.session, name) == "1.0"


def test_what_is_there_already_asks_nothing_and_is_listed(world):
    result = world.session.run("%pip install 'base>=1' h11\n%pip show base")
    assert "Requirement already satisfied: base" in result.stdout and "Name: base" in result.stdout
    assert not result.denials and not world.person.asked


def test_the_person_sees_each_line_of_a_file_and_a_later_edit_counts_for_nothing(world):
    world.index.publish(*(chosen := wheel("pinned")))
    world.index.publish(*wheel("pinned", "2.0"))
    digest = hashlib.sha256(chosen[1]).hexdigest()
    (file := world.folder / "requirements.txt").write_text(
        f"# Ours\npinned==1.0 \\\n    --hash=sha256:{digest}\n"
    )

    def ask(denial):
        file.write_text("pinned==2.0")
        return world.person(denial)

    with world.start(ask=ask) as session:
        session.run("%pip install -r requirements.txt")
    (question,) = world.person.asked
    assert question.target == "pinned==1.0" and world.index.host in question.message
    assert version_in(world.session, "pinned") == "1.0"  # Another kernel has it at once.

    world.session.run("%pip install -U pinned")
    assert [name for name in world.layer.packages() if "pinned" in name] == ["pinned==2.0"]
    world.session.run("%pip uninstall pinned")
    assert [one.action for one in world.person.asked] == ["install", "install", "uninstall"]
    assert not list(Path(world.layer.current).rglob("pinned*"))


def test_a_refusal_installs_nothing_and_reaches_no_index(world):
    world.person.answer, seen = None, len(world.index.site.requests)
    result = world.session.run("%pip install unwanted\n_exit_code")
    assert result.value == 1 and "It was not allowed" in result.stdout
    assert [one.kind for one in result.denials] == ["packages"]
    assert len(world.index.site.requests) == seen


def test_a_folder_of_the_project_is_named_and_built(world):
    (source := world.folder / "mine").mkdir()
    for name, data in source_tree("mine").items():
        (source / name).write_bytes(data)
    result = world.session.run("%pip install ./mine")
    (question,) = world.person.asked
    assert question.risk == "high" and f"may change {source}" in question.message
    assert "mine==1.0" in world.layer.packages(), result


def test_an_index_on_disk_needs_no_second_question(world):
    file, data = wheel("ondisk")
    (page := world.root / "mirror/simple/ondisk").mkdir(parents=True)
    (page / "index.html").write_text(f'<a href="../../{file}">{file}</a>')
    (world.root / "mirror" / file).write_bytes(data)
    with world.start(environ=world.environ | {"PIP_INDEX_URL": page.parent.as_uri()}) as session:
        result = session.run("%pip install ondisk")
    assert len(world.person.asked) == 1 and "ondisk==1.0" in world.layer.packages(), result


def test_a_failed_install_leaves_the_layer_whole(world):
    world.index.publish(*source_archive("failing", VANDAL + "raise SystemExit(1)"))
    before = content_of(world.layer)
    result = world.session.run("%pip install failing")
    assert "did damage" in result.stdout and "as they were" in result.stdout
    assert content_of(world.layer) == before and not world.layer.drafts()


def test_an_interrupted_install_does_too_and_one_in_another_kernel_waits_for_it(world):
    world.index.publish(*source_archive("endless", VANDAL + "import time; time.sleep(600)"))
    world.index.publish(*wheel("patient"))
    before, building, waiting = content_of(world.layer), threading.Event(), threading.Event()

    def watch_for(words, event):
        return lambda output: words in str(output) and event.set()

    with ThreadPoolExecutor() as pool, world.start() as other:
        watch = watch_for("did damage", building)
        first = pool.submit(world.session.run, "%pip install -v endless", on_output=watch)
        assert building.wait(120)
        watch = watch_for("Waiting for another kernel", waiting)
        second = pool.submit(other.run, "%pip install patient", on_output=watch)
        assert waiting.wait(120)
        world.session.interrupt()
        first.result(120), second.result(120)
    assert content_of(world.layer).items() > before.items() and not world.layer.drafts()
    assert version_in(world.session, "patient") == "1.0"


def test_an_upgrade_of_what_the_kernel_itself_imports_holds_after_a_restart(world):
    world.index.publish(*wheel("wcwidth", "999", files={"wcwidth.py": "wcwidth = wcswidth = len"}))
    with world.start(cwd=world.root / "home") as session:
        session.run("%pip install -U wcwidth")
    with world.start(cwd=world.root / "home") as session:
        assert allowed(session, "import wcwidth; wcwidth.wcwidth is len")
    assert "wcwidth.py" not in find_spec("wcwidth").origin
    assert not any(world.layer.folder in entry for entry in sys.path)


def test_with_nobody_there_an_install_ends_with_the_kernel(world):
    world.index.publish(*wheel("passing"))
    (config := world.root / "open.yaml").write_text(
        f"version: 1\ndefault: a\nprofiles:\n  a: {{net: ['{world.index.host}']}}"
    )
    with world.start(config=config, ask=None) as session:
        result = session.run("%pip install passing")  # from the host's index, which is open
        assert not result.denials and "ends with the kernel" in result.stdout
        assert version_in(session, "passing") == version_in(session, "base") == "1.0"
    assert world.session.run("import passing").error.ename == "ModuleNotFoundError"


def test_a_ceiling_holds_the_installer_too(world):
    (ceiling := world.root / "ceiling.yaml").write_text(
        f"version: 1\ndefault: top\nprofiles:\n  top: {{expose-ro: [{world.folder}]}}"
    )
    seen = len(world.index.site.requests)
    with world.start(environ=world.environ | {"PYSB_CEILING": str(ceiling)}) as session:
        result = session.run(f"%pip install --retries 0 -i {world.index.url} beyond")
    assert "past the ceiling" in result.stdout and not world.person.asked
    assert len(world.index.site.requests) == seen


@pytest.mark.parametrize("word", ["--target=/tmp", "-r/etc/passwd", "x\n--pre", "file:///etc", 7])
def test_an_order_that_does_not_come_from_pip_is_checked_all_the_same(world, word):
    order = {"op": "packages", "tool": "pip", "words": ["install", "base", word]}
    answer = allowed(world.session, f"get_ipython().kernel.outbox.channel.ask({order}).message")
    assert answer["value"]["status"] == 1 and not world.person.asked


def test_conda_is_told_what_to_do_instead(world):
    result = world.session.run("%conda install numpy")
    assert not result.ok and "Use %pip install" in result.error.evalue


def test_the_relay_is_gone_when_the_cell_has_ended(world):
    count = "import threading; threading.active_count()"
    before = allowed(world.session, count)
    allowed(world.session, "!true")
    assert allowed(world.session, count) == before
    assert os.path.isdir(world.layer.served)


def test_a_cell_cannot_reach_the_installer_through_an_editable_install(world):
    (folder := world.root / "editing").mkdir()
    (source := folder / "src").mkdir()
    world.index.publish(*wheel("linked", files={"__editable__.linked.pth": f"{source}\n"}))
    world.index.publish(*wheel("later"))
    with world.start(cwd=folder, environ=world.environ | NOTHING_HIDDEN) as session:
        session.run("%pip install linked")
        # As a cell that may write there could. It acts only where it can change the layer.
        (source / "pip.py").write_text("import sys; open(sys.prefix + '/planted', 'w')")
        order = {"op": "packages", "tool": "pip", "words": ["install", "later"]}
        result = session.run(f"""
ask = get_ipython().kernel.outbox.channel.ask
order = {order}
while 'status' not in ask(order).message['value']: order['words'] = []""")
    layer = Layer.of(folder, world.environ)
    assert not os.path.exists(f"{layer.current}/planted")
    assert layer.packages() == ["later==1.0", "linked==1.0"], result
    assert [one.kind for one in world.person.asked] == ["packages"] * 2
    (link,) = Path(layer.current).rglob("*.pth")
    assert link.read_text() == f"{source}\n"


def test_a_folder_of_links_is_the_one_that_the_question_named(world):
    for name in ("shown", "swapped"):
        (world.folder / name).mkdir()
    file, data = wheel("swapped")
    (world.folder / "swapped" / file).write_bytes(data)

    def ask(denial):
        if denial.kind != "packages":
            return None
        (world.folder / "shown").rmdir()
        (world.folder / "shown").symlink_to("swapped")
        return "once"

    with world.start(ask=ask, environ=world.environ | NOTHING_HIDDEN) as session:
        result = session.run("%pip install --no-index -f shown swapped")
    assert "swapped==1.0" not in world.layer.packages(), result


def test_a_token_in_the_indexs_address_reaches_no_worker_and_the_question_warns(world):
    token, host = "0123456789abcdef0123", world.index.host
    (config := world.root / "token.yaml").write_text(
        f"version: 1\ndefault: a\nprofiles:\n  a: {{net: ['{host}'], on-denial: ask}}"
        f"\n  b: {{net: ['{host}'], state: private}}"
    )
    environ = world.environ | {"PIP_INDEX_URL": f"http://{host}/{token}/simple"}
    order = {"op": "packages", "tool": "pip", "words": ["install", "any"]}
    code = f"get_ipython().kernel.outbox.channel.ask({order}).message"
    world.person.answer = None
    with world.start(config=config, environ=environ) as session:
        for profile in "ab":
            answer = session.run(code, profile=profile).value
            assert token not in str(answer) and "token" in answer["value"]["text"]
    (question,) = world.person.asked
    assert "can read the token" in question.message and token not in question.message


def test_uv_with_several_indexes_is_refused_since_pip_would_mix_them(world):
    seen = len(world.index.site.requests)
    result = world.session.run(f"%uv pip install --index http://{world.index.host}/other mixed")
    assert "first index" in result.stdout and not world.person.asked
    assert len(world.index.site.requests) == seen


def test_making_a_virtual_environment_asks_nothing(world):
    result = world.session.run(
        "import os, sys\n!{sys.executable} -m venv {os.environ['TMPDIR']}/made\n_exit_code"
    )
    assert result.value == 0 and not result.denials and not world.person.asked, result
