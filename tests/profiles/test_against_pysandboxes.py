"""PySandboxes 0.7.0 and this reader must agree on what each text allows."""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.language import registry, vocabulary
from pysb_kernel.policy.language.rules import EVAL_LISTS, name_set
from pysb_kernel.policy.network_decisions import Destination, judge
from pysb_kernel.profiles.conversion import to_yaml
from pysb_kernel.profiles.host import HostContext
from pysb_kernel.profiles.loader import load
from tests import support
from tests.support.policy import Project, allows, catalogue_of

ENVIRON = {
    "A_KEY": "a",
    "B_KEY": "b",
    "EMPTY": "",
    "DIR": "data",
    "WHICH": "DIR",
    "TWO": "math,json",
}
FILES = [
    "a.txt",
    ".env",
    "data/a.csv",
    "data/k.pem",
    "data/raw/b.csv",
    "my dir/a",
    "out/x/a.log",
    "it's#/a",
]
INCLUDED = {
    "more": 'python-import=re\ninclude "./sub/inner"',
    "sub/inner": 'include "beside"\ninclude "./more"',
    "sub/beside": "expose-ro=out/x",
    "beside": "python-import=os",
}
PROBES = {
    "environ": ENVIRON,
    "net": [
        list(where)
        for where in itertools.product(
            ["192.0.2.1", "198.51.100.9", "10.1.2.3", "127.0.0.1"],
            [80, 85, 443, 9000],
            ["tcp", "udp"],
            ["IN", "OUT"],
        )
    ],
    "modules": ["math", "json", "os", "re"],
    "eval-syntax": sorted(set().union(*vocabulary.SYNTAX_GROUPS.values()) - vocabulary.CORE_NODES),
    "eval-call": ["len", "list", "abs", "open"],
    "eval-attribute": [
        "upper",
        "append",
        "keys",
        "format",
        "format_map",
        "year",
        "real",
        "decode",
        "union",
    ],
    "eval-import": ["math", "os", "os.path"],
    "eval-magic": ["__name__", "__class__"],
}
SCALARS = (
    "timeout",
    "max_iterations",
    "max_call_depth",
    "max_depth",
    "max_nodes",
    "max_alloc",
    "namespace",
)

GOOD = """
expose-ro=.
expose-rw=.  # all
expose-ro=data/raw
expose-rw=./data/
expose-rw=${DIR}
expose-rw=${NO:-${NEITHER:-out}}
expose-rw=${${WHICH}}
expose-rw=out${EMPTY:-/x}
expose-ro=my dir
expose-ro=it's#
expose-ro=../outside
expose-ro=link
ignore=*.pem
ignore=.*
ignore=[ab].csv
ignore=<folder>/data/*.csv
env=X=1 # one
env=X="a # b"
env=Y=$A_KEY=${A_KEY}
env=Z=${NO}
env=W=
env=*_KEY=${*_KEY}
env=A_*=short
env=A_K*Y=long
env=B_KEY=exact
env=B_KEY=${NO}
unenv=B_*
net=ALLOW|tcp|192.0.2.0/24|443|OUT
net=ALLOW|*|192.0.2.1|*|*
net=ALLOW|tcp,udp|10.0.0.0/8|80,443|IN,OUT
net=ALLOW|udp|198.51.100.9|8000-|OUT
net=ALLOW|tcp|127.0.0.1|${PORT:-80}|IN
net=ALLOW|tcp|0.0.0.0/0|80-90|IN
net=DENY|*|10.1.0.0/16|*|OUT
net=DENY|tcp|192.0.2.1|80-443|*
python-import=math, json
python-import=${TWO}
python-import=*
python-import=
python-api=ALLOW:*
python-api=DENY:*
python-api=ALLOW:threads,process-exec
python-api=DENY:process-exec
python-api=ALLOW:os.system
python-api=DENY:os.system,native
python-api=ALLOW:process-control,privileges,introspection,deserialization
eval-syntax=arith,compare,conditional
eval-syntax=loop,comprehension,assign,func
eval-syntax=async,class,exception,context,import
eval-syntax=subscript,fstring,yield,Assert
eval-syntax=DENY:While,Lambda
eval-syntax:x=loop
eval-call=l*,abs
eval-call=DENY:list
eval-attribute=*
eval-attribute=str-methods,dict-methods,list-methods,set-methods
eval-attribute=num-methods,bytes-methods,date-methods,format
eval-attribute=DENY:up*
eval-import=math,os
eval-magic=__name__
eval-timeout=250ms
eval-timeout:x=2m
eval-max-iterations=1_000
eval-max-alloc=1.5mb
eval-max-depth:y=7
eval-namespace=closed
include "more"
include "absent"
include "${DIR}"
include-platform=linux "beside"
include-platform=darwin "more"
os-sandbox=landlock
remote-result-mode=objects
learn=false
""".strip().split("\n")
BAD = [
    *("expose=data", "expose-ro=", "expose-ro=data,out", 'expose-ro="my dir"', "nonsense", "env=X"),
    *("expose-ro=data\nexpose-rw=data", "eval-timeout=1s\neval-timeout=2s", "eval-timeout=soon"),
    *("env=A_*=1\nenv=*_K*=2", "env=X=${A:=b}", "eval-syntax=lop", "eval-syntax=F*", "eval-call="),
    *("eval-call=len,DENY:abs", "eval-namespace=open", "python-api=threads", "python-api=ALLOW:x"),
    *("net=ALLOW|tcp|192.0.2.1|443", "net=PERMIT|tcp|192.0.2.1|443|OUT", "os-sandbox=docker"),
]
#: Each is listed in docs/pysandboxes.md: the text, and where the verdicts differ.
DIFFERENT = {
    "expose-ro=a.txt": "valid",
    "expose-rw=later": "valid",
    "\ufeffexpose-ro=data": "valid",
    "expose-ro = data": "valid",
    "net=ALLOW|tcp|192.0.2.1|90-92,80|OUT": "valid",
    "os-sandbox=subprocess": "valid",
    "eval-timeout=0": "valid",
    "python-api=ALLOW:dynamic-code\neval-call=len": "valid",
    "eval-attribute=__class__": "valid",
    "net=ALLOW|tcp|0.0.0.0/0|443|OUT": "net",
    "expose-ro=.\nignore=raw/*.csv": "read",
    "expose-ro=.\nexpose-ro=data/raw\nignore=data": "read",
    "expose-ro=.\nignore=<folder>/data": "read",
    "env=HOME=/x": "env",
}
_seeded = random.Random(7)
_drawn = ["\n".join(_seeded.sample(GOOD, _seeded.randint(2, 9))) for _ in range(400)]
MIXED = [text for text in _drawn if not ("ALLOW:*" in text and "eval-" in text)]
TEXTS = [*GOOD, *BAD, *DIFFERENT, *MIXED]


class Comparison:
    def __init__(self, root):
        self.project = project = Project(root)
        for name in FILES:
            project.write("", name)
        for name, text in INCLUDED.items():
            project.write(text, name)
        (project.folder / "link").symlink_to(project.outside)
        self.paths = [str(project.folder / name) for name in FILES] + [f"{project.outside}/a"]
        self.files = {
            text: str(
                project.write(text.replace("<folder>", str(project.folder)), f"{n}.py-sandboxes")
            )
            for n, text in enumerate(TEXTS)
        }
        request = PROBES | {
            "folder": str(project.folder),
            "paths": self.paths,
            "files": list(self.files.values()),
        }
        probe = Path(support.__path__[0], "pysandboxes_probe.py")
        answer = json.loads(
            subprocess.check_output(
                [sys.executable, "-P", probe],
                input=json.dumps(request).encode(),
            )
        )
        self.functions = answer["functions"]
        self.theirs = dict(zip(self.files, answer["verdicts"], strict=True))

    def load(self, text):
        try:
            return load(self.files[text], HostContext.of(str(self.project.folder), ENVIRON))
        except ProfileError:
            return None

    def ours(self, catalogue):
        profile = catalogue.profile("default")
        language = profile.language
        named = {name: catalogue.profile(name).language for name in catalogue.document.profiles}
        return {
            **{
                action: [path for path in self.paths if allows(profile, action, path)]
                for action in ("read", "write")
            },
            "net": [
                where for where in PROBES["net"] if not judge(profile.net, Destination(*where))
            ],
            "env": dict(profile.env.values),
            "import": [
                name
                for name in PROBES["modules"]
                if name in name_set("python-import", language.imports)
            ],
            "api": [
                name
                for name in self.functions
                if registry.allows(language.api.allow, language.api.deny, name)
            ],
            "eval": {
                name: eval_set(rules.effective())
                for name, rules in named.items()
                if rules.sublanguage
            },
        }

    def differences(self, text):
        catalogue, theirs = self.load(text), self.theirs[text]
        if catalogue is None or theirs is None:
            return {} if catalogue is theirs else {"valid": (catalogue, theirs)}
        ours = self.ours(catalogue)
        return {key: (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]}


def eval_set(rules):
    opened = {
        key.removeprefix("eval-"): [
            name for name in PROBES[key] if name in name_set(key, getattr(rules, field))
        ]
        for field, key in EVAL_LISTS.items()
    }
    return opened | {name: getattr(rules, name) for name in SCALARS}


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    return Comparison(tmp_path_factory.mktemp("compared"))


@pytest.mark.parametrize("text", GOOD)
def test_both_read_a_line_alike(comparison, text):
    assert comparison.theirs[text] is not None
    assert comparison.differences(text) == {}


@pytest.mark.parametrize("text", BAD)
def test_both_refuse_a_wrong_text(comparison, text):
    assert (comparison.load(text), comparison.theirs[text]) == (None, None)


@pytest.mark.parametrize(("text", "where"), DIFFERENT.items())
def test_the_listed_differences_are_real(comparison, text, where):
    assert list(comparison.differences(text)) == [where]


def test_both_read_mixed_lines_alike(comparison):
    assert sum(comparison.theirs[text] is not None for text in MIXED) > 300
    assert {text: found for text in MIXED if (found := comparison.differences(text))} == {}


def test_a_converted_file_allows_the_same(comparison):
    for text in (*GOOD, *MIXED):
        if original := comparison.load(text):
            converted = catalogue_of(
                to_yaml(original), environ=ENVIRON, folder=comparison.project.folder
            )
            assert (converted.default, converted.names) == (original.default, original.names)
            assert converted.document.setting("learn", True) == ("learn=false" not in text)
            for name in original.document.profiles:
                pair = original.profile(name), converted.profile(name)
                assert within(*pair) and within(*pair[::-1]), text
