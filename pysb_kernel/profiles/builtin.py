"""The profiles that exist with no file."""

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.errors import Location
from pysb_kernel.policy.profile import KEYS
from pysb_kernel.policy.values import ExposedPath
from pysb_kernel.profiles.document import Declaration, Entry
from pysb_providers.links import real_path

DEFAULT = "notebook"

_RULES = {
    "notebook": ["expose-ro=."],
    "workspace": ["expose-rw=."],
    "untrusted": [
        *("state=private", "outputs=text", "eval-timeout=30s"),
        *("max-memory=2GB", "max-processes=512", "max-output=10MB", "max-disk=1GB"),
    ],
    "calculator": ["eval-syntax=arith", "eval-syntax=compare"],
}
NAMES = tuple(_RULES)


def builtin(name: str, context: Context) -> Declaration:
    origin = Location(f"built-in {name}")
    folder = context.notebook_folder or context.folder
    too_wide = folder in ("/", real_path(context.variables["HOME"]))
    entries = []
    for key, _, written in (rule.partition("=") for rule in _RULES[name]):
        if not key.startswith("expose-"):
            entries.append(Entry(key, KEYS[key].type.parse(written, context), written, origin))
        elif not too_wide:
            # The path is not resolved again: a link may have taken the folder's place.
            entries.append(Entry(key, ExposedPath(folder, folder), written, origin))
    return Declaration(origin, entries, closes_dotfiles=name in ("notebook", "workspace"))
