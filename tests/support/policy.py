"""A notebook's folder with a home of its own, for tests of profiles."""

import json
import textwrap
from pathlib import Path

import pytest

from pysb_kernel.cli import main
from pysb_kernel.policy.containment import meet, within
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.files import FilePolicy, decide
from pysb_kernel.policy.operations import File, Operation
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.profiles.description import grants_of, rules_of
from pysb_kernel.profiles.host import HostContext
from pysb_kernel.profiles.loader import parse
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.profiles.source import decode

FOLDER = "/nowhere/project"


class Project:
    def __init__(self, root: Path):
        self.root = root.resolve()
        self.folder, self.home, self.outside = (
            self.root / name for name in ("project", "home", "outside")
        )
        for folder in (self.folder, self.home, self.outside):
            folder.mkdir(parents=True)
        self.environ = {"HOME": str(self.home)}

    def write(self, text: str, name: str | Path = "sandbox.yaml") -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def write_users(self, text: str) -> Path:
        return self.write(text, self.home / ".config/pysb-kernel/sandbox.yaml")

    def set_ceiling(self, **keys) -> None:
        self.environ["PYSB_CEILING"] = str(
            self.write(one_profile(keys), self.root / "ceiling.yaml")
        )

    def resolver(self, **options) -> ProfileResolver:
        return ProfileResolver(self.folder, self.environ, **options)

    def trusted(self, text: str, name: str = "sandbox.yaml", **options) -> ProfileResolver:
        self.write(text, name)
        self.resolver().trust()
        return self.resolver(**options)

    def command(self, capsys, *words) -> tuple[int, str, str]:
        """Run `pysb-kernel` in the folder."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
                patch.delenv(name)
            for name, value in self.environ.items():
                patch.setenv(name, value)
            status = main([str(word) for word in words])
        return status, *capsys.readouterr()


def one_profile(keys: dict) -> str:
    """A file whose default profile, `p`, has these keys. `_` in a key stands for `-`."""
    body = {key.replace("_", "-"): value for key, value in keys.items()}
    return json.dumps({"default": "p", "profiles": {"p": body}}, default=str)


def catalogue_of(text: str | bytes, name="sandbox.yaml", environ=(), folder=FOLDER):
    data = textwrap.dedent(text).lstrip("\n").encode() if isinstance(text, str) else text
    context = HostContext.of(str(folder), {"HOME": "/nowhere/home", **dict(environ)})
    return parse(decode(f"{folder}/{name}", data), context)


def loads(name: str, data: bytes) -> bool:
    """Whether the file is valid. It gives profiles that work, or a printable ProfileError."""
    outcomes = []
    for trusted in (False, True):
        context = HostContext.of(FOLDER, {"HOME": "/nowhere", "A": "a"}, trusted=trusted)
        try:
            catalogue = parse(decode(f"{FOLDER}/{name}", data), context)
        except ProfileError as error:
            assert error.problems and str(error).replace("\n", "").isprintable()
            outcomes.append(False)
            continue
        assert all(line.isprintable() for line in grants_of(catalogue))
        for profile in map(catalogue.profile, catalogue.document.profiles):
            assert Profile.from_json(json.loads(json.dumps(profile.to_json()))) == profile
            assert all("=" in rule for rule in rules_of(profile))
            bound = catalogue.profile("notebook")
            assert within(meet(profile, bound), bound)
        outcomes.append(True)
    return outcomes[-1]


def profile_of(environ=(), **keys):
    return catalogue_of(one_profile(keys), environ=environ).profile("p")


def problems_of(text: str | bytes, name="sandbox.yaml", **options):
    with pytest.raises(ProfileError) as caught:
        catalogue_of(text, name, **options)
    return caught.value.problems


def allows(profile, action: str, path: object, created=()) -> bool:
    return judge_file(profile, Protected(), action, str(path), created) is None


def judge_file(profile, protected, action, path, created=()):
    """Decide on a path at which there is nothing."""
    operation = Operation(action, files=(File(path),), created=created)
    return decide(FilePolicy(profile.name, profile.files, protected), operation)
