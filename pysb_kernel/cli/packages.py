"""`pysb-kernel packages`: list or clear what `%pip install` has kept for projects."""

import argparse
import os
import sys
from pathlib import Path

from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.packages.installer import remove_drafts
from pysb_kernel.store.packages import Layer, LayerError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--folder", type=Path, default=Path(), help="a folder of the project; default: this one"
    )
    which.add_argument("--all", action="store_true", help="the layers of every project")


def run(arguments: argparse.Namespace) -> int:
    layers = list(Layer.all(os.environ))
    where = "any project"
    if not arguments.all:
        project = _project_of(arguments.folder.resolve())
        own = Layer.of(project, os.environ).folder
        layers = [x for x in layers if x.folder == own or _about(x).get("project") == str(project)]
        where = printable(str(project))
    if not layers:
        print(f"No packages are kept for {where}.", file=sys.stderr)
    return max(map(_clear if arguments.action == "clear" else _list, layers), default=0)


def _project_of(folder: Path) -> Path:
    """A project that is gone is named by the path that it had."""
    if not folder.is_dir():
        return folder
    resolver = ProfileResolver(folder, os.environ)
    try:
        return resolver.project
    finally:
        resolver.close()


def _about(layer: Layer) -> dict[str, str]:
    try:
        return layer.describe()
    except LayerError:
        return {}


def _title(layer: Layer) -> str:
    about = _about(layer)
    if not about:
        return f"{printable(layer.folder)}, which is damaged or from a later release"
    gone = "" if os.path.isdir(about["project"]) else " (gone)"
    return f"{printable(about['project'])}{gone}, on {printable(about['python'])}"


def _list(layer: Layer) -> int:
    print(_title(layer), *(f"  {printable(name)}" for name in layer.packages()), sep="\n")
    return 0


def _clear(layer: Layer) -> int:
    title = _title(layer)
    if not (lock := layer.try_lock()):
        print(f"Not cleared, because a kernel is installing there: {title}", file=sys.stderr)
        return 1
    with lock:
        layer.clear()
        remove_drafts(layer.drafts())
    print(f"Cleared {title}")
    return 0
