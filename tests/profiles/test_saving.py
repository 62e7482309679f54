import contextlib
import os
import resource
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.errors import RuleRefused
from tests.support.policy import Project, allows, one_profile

HEAD = "# mine\nprofiles:\n  p:  # why\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "    expose-ro:\n      - a  # x\n    # y\n    state: fork\n",
            "    expose-ro:\n      - a  # x\n      - /d\n    # y\n    state: fork\n",
        ),
        ("    expose-ro:\n    - a", "    expose-ro:\n    - a\n    - /d\n"),
        ("    expose-ro: [é, b]  # x\n", "    expose-ro: [é, b, /d]  # x\n"),
        (
            "    expose-ro: [\n      a,  # x\n    ]\n",
            "    expose-ro: [\n      a, /d,  # x\n    ]\n",
        ),
        ("    expose-ro: []\n", "    expose-ro: [/d]\n"),
        ("    expose-ro: ${A:-a}  # x\n", "    expose-ro: ['${A:-a}', /d]  # x\n"),
        (
            "    expose-ro: >-\n      a\n    state: fork\n",
            "    expose-ro: [a, /d]\n    state: fork\n",
        ),
        ("     state: fork\n  q:\n", "     state: fork\n     expose-ro:\n       - /d\n  q:\n"),
        (
            "    env:\n      A: |\n        a\n  q:\n",
            "    env:\n      A: |\n        a\n    expose-ro:\n      - /d\n  q:\n",
        ),
        ("    {state: fork}\n", "    {state: fork, expose-ro: [/d]}\n"),
        ("  q:\n", "    expose-ro:\n      - /d\n  q:\n"),
    ],
)
def test_a_rule_is_added_to_yaml_in_place(project, before, after):
    path = project.trusted(HEAD + before).save("p", ["expose-ro=/d"])
    assert path.read_text() == HEAD + after
    assert allows(project.resolver().select("p"), "read", "/d")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            HEAD + "    net:\n      host: a.org  # x\n\n      methods: GET\n",
            HEAD + "    net:\n      - host: a.org  # x\n\n        methods: GET\n      - b.org:80\n",
        ),
        (
            HEAD + "    net: {  # x\n      host: a.org}\n",
            HEAD + "    net: [{  # x\n      host: a.org}, 'b.org:80']\n",
        ),
        (
            "null  # x\n...\n",
            "# x\n\nprofiles:\n  notebook:\n    extends: notebook\n    net:\n      - b.org:80\n",
        ),
    ],
)
def test_a_lone_mapping_or_an_empty_document_takes_a_rule_and_keeps_its_comments(
    project, before, after
):
    resolver = project.trusted(before)
    name = "p" if "p" in resolver.names() else "notebook"
    assert resolver.save(name, ["net=b.org:80"]).read_text() == after


def test_lines_are_added_and_scalars_replaced_in_place(project):
    text = "# mine\neval-timeout=1s  # short\neval-timeout:x=1s\nexpose-ro=/d # data\nexpose-ro=/d/"
    resolver = project.trusted(text, ".py-sandboxes")
    resolver.save("default", ["eval-timeout=2s", "expose-rw=/d", "net=a.org:443"])
    path = resolver.save("x", ["eval-syntax=For", "python-api=ALLOW:os.system"])
    assert path.read_text() == (
        "# mine\neval-timeout=2s  # short\neval-timeout:x=1s\nexpose-rw=/d # data\nexpose-rw=/d\n"
        "net=ALLOW|tcp|a.org|443|OUT\neval-syntax:x=For\npython-api=ALLOW:os.system\n"
    )
    assert project.resolver().describe()["trusted"]


@pytest.mark.parametrize(
    "rule",
    [
        "expose-rw=/d",
        "net=[::1]:80",
        "net=ALLOW|udp|a.org|53|OUT",
        'net={"host": "a.org", "methods": ["GET"], "paths": ["/${HOME}"]}',
        "python-import=yes",
        "python-api=ALLOW:os.system",
        "eval-call=%time",
        "eval-magic=__name__",
        "eval-timeout=7.5s",
        "eval-max-iterations=2000000",
        "eval-max-alloc=20000001",
        "eval-namespace=adaptive",
        "max-memory=2GB",
        "outputs=trusted",
    ],
)
def test_a_saved_rule_means_what_the_granted_one_does(project, rule):
    keys = {
        "python_import": [],
        "python_api": [],
        "eval_syntax": [],
        "eval_namespace": "closed",
        "max_memory": "1GB",
    }
    resolver = project.trusted(one_profile(keys))
    before = resolver.default()
    granted = resolver.widen(before, [rule])
    resolver.save("p", [rule])
    saved = project.resolver().default()
    assert within(saved, granted) and within(granted, saved) and not within(saved, before)


AWKWARD = st.sampled_from(
    [
        "${HOME}",
        "$",
        "{",
        "}",
        " #",
        "*",
        ",",
        "'",
        '"',
        "\n",
        "\\",
        ": ",
        "~",
        " ",
        "\u202e",
        "\x85",
        "é",
        "😀",
        "\udcff",
        "a",
    ]
)


@pytest.mark.parametrize("file", ["sandbox.yaml", ".py-sandboxes"])
@given(name=st.lists(AWKWARD, min_size=1, max_size=4).map("".join))
def test_a_saved_path_stays_literal_or_is_refused(tmp_path_factory, file, name):
    project = Project(tmp_path_factory.mktemp("literal"))
    resolver = project.trusted(one_profile({}) if file == "sandbox.yaml" else "", file)
    try:
        resolver.save(resolver.default().name, [f"expose-ro=/d/{name}"])
    except RuleRefused as refused:
        is_plain = not name.strip("aé😀")
        assert ("not UTF-8" in str(refused)) == ("\udcff" in name)
        assert "\udcff" in name or (file == ".py-sandboxes" and not is_plain)
        assert not project.resolver().default().files.exposed
    else:
        assert project.resolver().default().files.read_only == {f"/d/{name}"}


def test_with_no_file_one_is_created_and_trusted(project):
    resolver = project.resolver()
    preview = resolver.preview("notebook", ["expose-ro=/d"])
    assert "+      - /d\n" in preview and not os.listdir(project.folder)
    assert resolver.save("notebook", ["expose-ro=/d"]) == project.folder / "sandbox.yaml"
    assert project.resolver().default().files.read_only == {"/d", str(project.folder)}
    assert project.resolver().default().files.dotfiles_closed


def test_a_saved_selection_declares_the_profile(project):
    project.resolver().save("notebook", ["profile=workspace"])
    assert project.resolver().select("workspace").files.writable


def test_the_users_file_is_the_one_in_force(project):
    users = project.write_users("# mine\n")
    assert project.resolver().save("notebook", ["expose-ro=/d"]) == users
    assert allows(project.resolver().default(), "read", "/d")


def test_saving_trusts_nothing_else_in_the_file(project):
    project.write(one_profile({"expose_ro": "/planted"}))
    for path in ("/d", "/e"):
        project.resolver().save("p", [f"expose-ro={path}"])
    later = project.resolver()
    assert later.default().files.read_only == {"/d", "/e"}
    assert not later.describe()["trusted"]


def test_saving_does_not_trust_what_was_edited_a_moment_ago(project):
    resolver = project.trusted(one_profile({}))
    resolver.default()
    project.write(one_profile({"expose_ro": "/planted"}))
    resolver.save("p", ["expose-ro=/d"])
    assert project.resolver().default().files.read_only == {"/d"}


def test_a_path_that_became_a_link_is_not_saved(project):
    (project.outside / "a").symlink_to(project.home)
    with pytest.raises(RuleRefused, match="symlink"):
        project.resolver().save("notebook", [f"expose-ro={project.outside}/a"])
    assert not os.listdir(project.folder)


def test_a_list_that_an_anchor_shares_is_left_alone(project):
    resolver = project.trusted("profiles: {p: {expose-ro: &a [x]}, q: {expose-ro: *a}}")
    with pytest.raises(RuleRefused, match="anchor"):
        resolver.save("p", ["expose-ro=/d"])


def test_line_ends_encoding_mode_and_links_are_kept(project, capsys):
    real = project.outside / "sandbox.yaml"
    real.write_bytes("profiles:\r\n  p:\r\n".encode("utf-16"))
    real.chmod(0o640)
    (project.folder / "sandbox.yaml").symlink_to(real)
    project.command(capsys, "trust")
    project.resolver().save("p", ["expose-ro=/d"])
    assert (
        real.read_bytes().decode("utf-16")
        == "profiles:\r\n  p:\r\n    expose-ro:\r\n      - /d\r\n"
    )
    assert real.stat().st_mode & 0o777 == 0o640


@contextlib.contextmanager
def room_for(size):
    """Writes fail past this size, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [10, 5000], ids=["for nothing", "for the record only"])
def test_a_full_disk_leaves_the_old_file_whole_and_trusted(project, room):
    text = one_profile({"expose_ro": "/old"}) + "\n#" + "-" * 9000
    resolver = project.trusted(text)
    with pytest.raises(RuleRefused, match="Nothing was saved"), room_for(room):
        resolver.save("p", ["expose-ro=/d"])
    assert [path.read_text() for path in project.folder.iterdir()] == [text]
    assert project.resolver().default().files.read_only == {"/old"}


def test_kernels_that_save_at_once_lose_nothing(project):
    code = (
        "import os, sys; from pysb_kernel.profiles.resolver import ProfileResolver\n"
        "authority = ProfileResolver('.', os.environ); print(flush=True); sys.stdin.read()\n"
        "for n in range(10): authority.save('notebook', [f'expose-ro=/d/{os.getpid()}/{n}'])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", code]
    with contextlib.ExitStack() as stack:
        kernels = [
            stack.enter_context(
                subprocess.Popen(command, cwd=project.folder, env=project.environ, **pipes)
            )
            for _ in range(3)
        ]
        for kernel in kernels:
            kernel.stdout.readline()
        for kernel in kernels:
            kernel.stdin.close()
    assert [kernel.returncode for kernel in kernels] == [0, 0, 0]
    assert len(project.resolver().default().files.read_only) == 31
    assert project.resolver().describe()["trusted"]
