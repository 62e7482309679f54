"""From a command line to an order, and the host's settings for it. No worker is started."""

import shlex
import sys
from ipaddress import ip_address

import pytest

from pysb_kernel.policy.network_decisions import Destination, judge_resolved
from pysb_kernel.policy.packages import MAX_SHOWN, Order
from pysb_kernel.session.packages.indexes import Indexes
from pysb_kernel.worker.pip_orders import is_satisfied, read_order

ORDERS = {
    "-qU a --user b[x,y]>=1,<2": "--upgrade --quiet a b[x,y]>=1,<2",
    "a -i https://h/simple --no-cache-dir": "--index-url=https://h/simple a",
    "--default-index=https://h a --reinstall": "--force-reinstall --index-url=https://h a",
    "'a ; python_version < \"4\"'": "'a ; python_version < \"4\"'",
    "'a @ git+https://h/a.git@v1#egg=a'": "'a @ git+https://h/a.git@v1#egg=a'",
    "-e .[dev] a.whl file:///b.zip": "--editable={0}[dev] {0}/a.whl /b.zip",
    "-r sub/outer.txt": "--pre inner==1 --constraint=b<2 'a==1 --hash=sha256:00'",
}
BAD_WORDS = [
    *("--target=/x", "--python=/x", "-r/x", "--requirement=/x", "--index-url=file:///x"),
    *("a --index-url=https://h", "a\n--pre", "a; x --hash=y -e .", "--constraint=a; -r x"),
    *("https://h/${PIP_INDEX_URL}", "a @ file:///x", "./x", "../x", "git+ssh://h/x", "a\\"),
    *("requ\N{CYRILLIC SMALL LETTER IE}sts", "/x\N{RIGHT-TO-LEFT OVERRIDE}", "", None),
    "a" * (MAX_SHOWN + 1),
]


@pytest.mark.parametrize("line", ORDERS)
def test_a_command_becomes_words_that_name_no_further_file(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    for name, text in {
        "outer.txt": "-r inner.txt # why\n-c limits.txt\n\na==1 \\\n  --hash=sha256:00\n",
        "inner.txt": "\ufeff--pre\r\ninner==1\r\n",
        "limits.txt": "b<2",
    }.items():
        (tmp_path / "sub" / name).write_text(text)
    words = read_order("install", shlex.split(line)).words[1:]
    assert sorted(words) == sorted(shlex.split(ORDERS[line].format(tmp_path)))


@pytest.mark.parametrize("word", BAD_WORDS, ids=lambda word: ascii(word)[:30])
def test_a_word_in_which_pip_could_read_more_than_is_shown_is_refused(word):
    with pytest.raises(ValueError):
        Order.parse(["install", "fine", word])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ada:pw@h/a.whl", "https://ada:****@h/a.whl"),
        ("https://token@h/a.whl", "https://****@h/a.whl"),
        ("https://real#@fake/a.whl", "https://real#@fake/a.whl"),
    ],
)
def test_a_password_is_not_shown_and_a_host_always_is(url, shown):
    assert Order.parse(["install", url]).shown == shown


def test_a_builds_setting_cannot_hide_as_a_password():
    word = "--config-settings=a=://$(hidden)@"
    assert Order.parse(["install", "a", word]).shown == f"a {word}"


@pytest.mark.parametrize(
    ("line", "is_idle"),
    [
        ("ipykernel H11>=0.1", True),
        ("'absent; python_version < \"3\"'", True),
        ("h11<0.1", False),
        ("-U h11", False),
        ("h11 absent", False),
        ("ipython[doc]", False),
    ],
)
def test_only_an_install_with_nothing_to_do_goes_unasked(line, is_idle):
    assert is_satisfied(read_order("install", shlex.split(line)), sys.path) is is_idle


SETTINGS = {
    "none": ({}, {}, "pip", [("https://pypi.org/simple", "", "")]),
    "install beats global": (
        {".config/pip/pip.conf": "[install]\nindex_url=https://b\n[global]\nindex-url=https://a"},
        {},
        "pip",
        [("https://b", "", "")],
    ),
    "a variable beats a file": (
        {".pip/pip.conf": "[global]\nindex-url=https://a\nextra-index-url=\n https://t0k@c"},
        {"PIP_INDEX_URL": "https://u:p%40ss@b/x"},
        "pip",
        [("https://b/x", "u", "p@ss"), ("https://c", "", "t0k")],
    ),
    "netrc": (
        {".netrc": "machine b login u password p\ndefault login x password y"},
        {"PIP_INDEX_URL": "https://b", "PIP_EXTRA_INDEX_URL": "https://c"},
        "pip",
        [("https://b", "u", "p"), ("https://c", "", "")],
    ),
    "uv's own": (
        {},
        {"PIP_INDEX_URL": "https://a", "UV_DEFAULT_INDEX": "my-own=https://b"}
        | {"UV_INDEX_MY_OWN_USERNAME": "u", "UV_INDEX_MY_OWN_PASSWORD": "p"},
        "uv",
        [("https://b", "u", "p")],
    ),
    "uv's, for pip": ({}, {"UV_INDEX_URL": "https://b"}, "pip", [("https://b", "", "")]),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    import configparser

    real = configparser.RawConfigParser.read
    monkeypatch.setattr(  # The machine's own settings stay out.
        configparser.RawConfigParser,
        "read",
        lambda self, file: file.startswith(str(tmp_path)) and real(self, file),
    )

    def read(files, environ, tool="pip", words=()):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        order = Order.parse(["install", "a", *words])
        return Indexes.read({"HOME": str(tmp_path), **environ}, tool, order)

    return read


@pytest.mark.parametrize("case", SETTINGS)
def test_the_hosts_settings_are_read_as_their_tool_reads_them(read, case):
    *given, expected = SETTINGS[case]
    indexes = read(*given)
    assert [(one.location, one.user, one.secret) for one in indexes.sources] == expected
    assert "@" not in str(indexes.variables({}))


def test_an_index_that_the_cell_names_gets_none_of_the_hosts_passwords(read):
    files, environ = (
        {".netrc": "machine b login u password p"},
        {"PIP_INDEX_URL": "https://u:p@a/x"},
    )
    words = ["--index-url=https://a/other", "--extra-index-url=https://b"]
    assert [one.secret for one in read(files, environ, words=words).sources] == ["", ""]


def test_a_token_in_an_indexs_path_is_masked(read):
    indexes = read({}, {"PIP_INDEX_URL": "https://a/0123456789abcdef0123/simple"})
    assert indexes.masked("in https://a/0123456789abcdef0123/simple") == "in https://a/****/simple"


def test_a_malformed_file_is_named_and_not_quoted(read):
    with pytest.raises(ValueError, match=r"pip\.conf is not a valid") as raised:
        read({".pip/pip.conf": "index-url = https://u:hunter2@a"}, {})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "tokens"),
    [
        ("artifactory/api/pypi/pypi-virtual-remote/simple", []),
        ("api/v4/projects/12345678/packages/pypi/+simple/cu121", []),
        ("aB3dE6gH9jK2/org/simple", ["aB3dE6gH9jK2"]),
        ("t/eyJhbGci.eyJzdWIi.SflKxw/simple", ["eyJhbGci.eyJzdWIi.SflKxw"]),
        ("simple?key=k", ["key=k"]),
    ],
)
def test_a_token_is_told_from_a_name(read, path, tokens):
    assert read({}, {"PIP_INDEX_URL": f"https://a/{path}"}).tokens == tokens


def test_a_malformed_address_is_not_quoted(read):
    with pytest.raises(ValueError, match="index-url is not a valid") as raised:
        read({}, {"PIP_INDEX_URL": "https://u:hunter2\N{ACCOUNT OF}@a"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("destination", "address", "is_allowed"),
    [
        (Destination("own.test", 443), "10.1.2.3", True),
        (Destination("own.test", 443), "fd12::3", True),
        (Destination("own.test", 443), "169.254.169.254", False),
        (Destination("own.test", 22), "10.1.2.3", False),
        (Destination("own.test", 443, "udp"), "10.1.2.3", False),
        (Destination("cells.test", 443), "10.1.2.3", False),
    ],
)
def test_only_the_persons_own_index_may_be_on_the_intranet(read, destination, address, is_allowed):
    environ = {"PIP_INDEX_URL": "https://own.test/simple"}
    indexes = read({}, environ, words=["--extra-index-url=https://cells.test/simple"])
    refused = judge_resolved((), destination, ip_address(address)).refusal("a")
    assert indexes.is_on_intranet(refused) is is_allowed


def test_the_home_is_never_opened_as_what_lies_beside_an_index(read, tmp_path):
    files = {"simple/a": "", "mirror/simple/a": ""}
    assert read(files, {"PIP_INDEX_URL": f"{tmp_path}/simple"}).stores == ()
    beside = read(files, {"PIP_INDEX_URL": f"{tmp_path}/mirror/simple"}).stores
    assert beside == (f"{tmp_path}/mirror",)
