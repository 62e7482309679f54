"""What `~` means to the notebook's worker: `~/name` is the person's own, and `~/.name` is private.

$HOME names a private folder, in which a symlink stands for each name that is the person's. The
links only serve `stat`, `chdir` and their kin. The broker goes by `resolve`, and judges the real
path.
"""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from pysb_providers.links import real_path, with_parents

#: Tools look for these before they open them, and take an empty one for none. So an empty
#: stand-in makes them open it, which shows that the person's own settings would have been used.
_SETTINGS = """
.config/matplotlib/matplotlibrc .config/matplotlib/stylelib .config/dask .dask .gitconfig
.config/git/config .netrc .pgpass .aws/config .aws/credentials
.astropy/config/astropy.cfg .keras/keras.json .pytensorrc .kaggle/kaggle.json
""".split()  # noqa: SIM905

#: While these are only readable, the private ones stay, so that new downloads have a place.
#: The worker links the person's files into them.
_MODEL_CACHES = (".cache/huggingface/hub", ".cache/torch/hub")


class Home:
    """Only the broker changes the private folder, so nothing there moves between two steps."""

    def __init__(self, private: str) -> None:
        self.private = private
        #: The person's home. A private worker has none.
        self.real = ""
        #: Whether a rule lets the cell read a real path.
        self.is_open: Callable[[str], bool] = lambda path: False
        self.is_writable: Callable[[str], bool] = lambda path: False
        self._spelled = ""
        self._cache = os.readlink(link) if os.path.islink(link := f"{private}/.cache") else None
        #: For each name of the person's, the text of its link.
        self._names: dict[str, str] = {}
        #: For each private dotfile that a rule has replaced, the real one.
        self._shared: dict[str, str] = {}
        self._stand_ins: set[str] = set()
        self._offered: set[str] = set()

    def follow(self, home: str) -> None:
        """Link the names that this home now has."""
        if not self.real:
            self._spelled, self.real = home.rstrip("/"), real_path(home)
            for name in _SETTINGS:
                with suppress(OSError):
                    self._make_stand_in(name)
        with suppress(OSError), os.scandir(self.real) as entries:
            plain = (entry for entry in entries if not entry.name.startswith("."))
            now = {e.name: _target(e.path) if e.is_symlink() else e.path for e in plain}
            for name, _ in now.items() ^ self._names.items():
                self.notice(os.path.join(self.real, name))

    def notice(self, path: str) -> None:
        """The file at this real path may be new or gone."""
        folder, name = os.path.split(path)
        if folder != self.real or name.startswith("."):
            return
        with suppress(OSError):
            if name in self._names:
                del self._names[name]
                os.unlink(f"{self.private}/{name}")
            if os.path.lexists(path):
                self._names[name] = _target(path) if os.path.islink(path) else path
                os.symlink(self._names[name], f"{self.private}/{name}")

    def resolve(self, folder: str, name: str) -> str | None:
        """The person's path that this name in a real folder stands for, if there is one."""
        if self.real and folder == self.private and not name.startswith("."):
            return os.path.join(self.real, name)
        return self._shared.get(f"{folder}/{name}")

    def may_be_link(self, path: str) -> bool:
        """A quick test, by the last name alone."""
        name = path.rpartition("/")[2]
        return name in self._names or any(link.endswith(f"/{name}") for link in self._shared)

    def respell(self, path: str) -> str:
        """A path that is kept, as in a symlink, must outlast the private folder."""
        name = path.removeprefix(f"{self.private}/")
        while name != path and name.startswith(("/", "./")):
            name = name.partition("/")[2]
        is_persons = self.real and name != path and not name.startswith(".")
        return os.path.join(self.real, name) if is_persons else path

    def share(self, exposed: Collection[str], named: Iterable[str]) -> None:
        """Put each dotfile that a rule opens in the place of the private one."""
        if not self.real:
            return
        homes = (f"{self.real.rstrip('/')}/", f"{self._spelled}/")
        names = {*_SETTINGS, *self._offered}
        dotted = [path for path in (*exposed, *named) if "/." in path]
        for home in homes:
            names.update(p[len(home) :] for p in dotted if p.startswith(f"{home}."))
        if any(path in exposed for path in ("/", *with_parents(self.real))):
            with suppress(OSError):
                names.update(n for n in os.listdir(self.real) if n[0] == "." and n != ".cache")
        wanted: dict[str, str] = {}
        for name in sorted(map(os.path.normpath, names)):
            real, path = os.path.join(self.real, name), f"{self.private}/{name}"
            is_inside_another = any(path.startswith(f"{outer}/") for outer in wanted)
            if name[:2] == ".." or is_inside_another:
                continue
            target = real_path(real)
            if name in _MODEL_CACHES and not self.is_writable(target):
                continue
            if target in exposed or (os.path.exists(target) and self.is_open(target)):
                wanted[path] = real
        for path in self._shared.keys() - wanted.keys():
            with suppress(OSError):
                self._make_way(path)
                os.unlink(path)
                os.rename(_aside(path), path)
        for path in wanted.keys() - self._shared.keys():
            with suppress(OSError):
                self._make_way(path)
                _set_aside(path)
                os.symlink(wanted[path], path)
        self._shared = wanted

    def settings_behind(self, path: str) -> str | None:
        """If a read here misses a dotfile that the person has, that one. It may be a symlink."""
        if not self.real or not path.startswith(f"{self.private}/."):
            return None
        name = os.path.relpath(path, self.private)
        is_own = name not in self._stand_ins and os.path.lexists(path)
        if is_own or name.startswith(("..", ".cache", ".inputrc", ".terminfo")) or name[0] != ".":
            return None
        persons = os.path.join(self.real, name)
        return persons if os.path.exists(persons) else None

    def is_news(self, path: str) -> bool:
        """Each file is offered once, however often tools look for it."""
        name = os.path.relpath(path, self.private)
        is_new = name not in self._offered
        self._offered.add(name)
        return is_new

    def _make_stand_in(self, name: str) -> None:
        real, path = os.path.join(self.real, name), f"{self.private}/{name}"
        if os.path.exists(real):
            self._make_way(path)
            (os.mkdir if os.path.isdir(real) else os.mknod)(path)
            self._stand_ins.add(name)

    def _make_way(self, path: str) -> None:
        """Make true folders of all that leads here: a link of the worker's could lead anywhere."""
        folder = self.private
        for name in os.path.relpath(path, folder).split("/")[:-1]:
            folder = f"{folder}/{name}"
            if os.path.islink(folder) or not os.path.isdir(folder):
                _set_aside(folder)
                os.mkdir(folder)
                os.chmod(folder, 0o700)  # The umask is the cell's.
                if folder == f"{self.private}/.cache" and self._cache:
                    for cached in os.listdir(self._cache):
                        os.symlink(f"{self._cache}/{cached}", f"{folder}/{cached}")


def _target(link: str) -> str:
    """If the person's file is a link itself, `readlink` must say where that leads."""
    return os.path.join(os.path.dirname(link), os.readlink(link))


def _aside(path: str) -> str:
    return f"{path}.private"


def _set_aside(path: str) -> None:
    if os.path.lexists(path):
        os.rename(path, _aside(path))
