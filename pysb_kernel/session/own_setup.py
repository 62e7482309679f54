"""Brings the person's own set-up into the notebook's worker, each part by one ordinary rule."""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.exposure import READ
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import printable
from pysb_kernel.session import model_caches
from pysb_kernel.store.atomic import write_whole
from pysb_kernel.store.places import config_folder, home
from pysb_kernel.wire.frames import Message
from pysb_providers.links import real_path

_GIT_SETTINGS = (".gitconfig", ".config/git/config")
_MATPLOTLIB = {"matplotlibrc": "settings", "stylelib": "styles"}
_GIT_SECONDS = 5


class OwnSetup:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    @cached_property
    def _identities(self) -> str:
        """Files that the host writes, each with a name and an address for Git and nothing else."""
        return real_path(f"{config_folder(self._environ)}/git")

    @cached_property
    def _matplotlib(self) -> dict[str, str]:
        return {name: self._at_home(f".config/matplotlib/{name}") for name in _MATPLOTLIB}

    @cached_property
    def startup(self) -> str | None:
        """IPython's folder of start-up files, if it has any."""
        ipython = self._environ.get("IPYTHONDIR") or f"{home(self._environ)}/.ipython"
        folder = real_path(f"{ipython}/profile_default/startup")
        with suppress(OSError):
            if any(name.endswith((".py", ".ipy")) for name in os.listdir(folder)):
                return folder
        return None

    def variables(self, profile: Profile) -> dict[str, str]:
        variables = model_caches.variables(profile, self._environ)
        named = profile.files.read_only & {*profile.files.by_folder.get(self._identities, ())}
        if identities := list(filter(os.path.isfile, named)):
            # The system's file ranks lowest, so a repository's own name and address still win.
            variables["GIT_CONFIG_SYSTEM"] = max(identities, key=os.path.getmtime)
        return variables

    def briefing(self, profile: Profile) -> Message:
        files = profile.files
        return {
            "matplotlib": [n for n, p in self._matplotlib.items() if files.access(p).level >= READ],
            "startup": self.startup,
            # A rule for all of the home does not mean that they should run.
            "runs_startup": self.startup in files.exposed,
        }

    def startup_notice(self) -> Refusal | None:
        if not (folder := self.startup):
            return None
        message = (
            f"Your IPython start-up files in {printable(folder)} have not run. To have them run "
            "before the next cell, allow that folder. Every cell can then read them"
        )
        rule = f"expose-ro={folder}"
        return Refusal("file", "list", folder, rule, message, "medium", "os", notice=True)

    async def reword(self, notice: Refusal, profile: Profile, project: Path) -> Refusal | None:
        """Make a notice about a tool's settings offer just what helps. None: it has that."""
        for name, path in self._matplotlib.items():
            if notice.target == path:
                message = (
                    f"Your matplotlib {_MATPLOTLIB[name]} in {printable(path)} are not used, "
                    "because they are closed. Allow them, and they apply from the next cell"
                )
                return replace(notice, message=message, risk="low")
        if notice.target not in map(self._at_home, _GIT_SETTINGS):
            return notice
        try:
            name, address = [await self._ask_git(key, project) for key in ("name", "email")]
            if not (name or address):
                return notice
            path = self._write_identity(name, address)
        except OSError:
            return notice
        if path in profile.files.exposed:
            return None
        message = (
            f"Git does not have your name and address, {printable(f'{name} <{address}>')}. "
            "Allow this to give it those, and nothing else of your Git settings"
        )
        return replace(notice, target=path, rule=f"expose-ro={path}", message=message, risk="low")

    async def _ask_git(self, key: str, project: Path) -> str:
        """In the project, for the includes that depend on it. `--global` takes no value there."""
        environ = {k: v for k, v in self._environ.items() if k in ("HOME", "XDG_CONFIG_HOME")}
        git = await asyncio.create_subprocess_exec(
            *("git", "config", "--global", "--includes", "--get", f"user.{key}"),
            cwd=project,
            env=environ | {"PATH": f"/usr/local/bin:{os.defpath}", "HOME": home(self._environ)},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            async with asyncio.timeout(_GIT_SECONDS):
                return os.fsdecode((await git.communicate())[0]).partition("\n")[0]
        finally:
            if git.returncode is None:
                git.kill()

    def _write_identity(self, name: str, address: str) -> str:
        lines = ["[include]", "path = /etc/gitconfig", "[user]"]
        for key, text in (("name", name), ("email", address)):
            if escaped := re.sub(r'["\\]', r"\\\g<0>", text):
                lines.append(f'{key} = "{escaped}"')
        file_name = re.sub(r"[^\w@.+-]|^\.", "_", address or name)[:60]
        os.makedirs(self._identities, exist_ok=True)
        write_whole(
            path := f"{self._identities}/{file_name}", os.fsencode("\n".join(lines)) + b"\n"
        )
        return path

    def _at_home(self, name: str) -> str:
        return real_path(f"{home(self._environ)}/{name}")
