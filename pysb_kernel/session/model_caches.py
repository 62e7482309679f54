"""Finds the person's caches of models and data, and offers each as one choice.

`worker/model_caches.py` uses them. What is open is decided by ordinary `expose-ro` rules.
"""

import json
import os
from collections.abc import Mapping
from string import Template
from typing import TYPE_CHECKING, NamedTuple

from pysb_kernel.policy.exposure import READ, WRITE
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.wording import printable
from pysb_kernel.store.places import home, xdg
from pysb_providers.links import real_path

if TYPE_CHECKING:
    from pysb_kernel.policy.choice import Choice, Surroundings
    from pysb_kernel.policy.denial import Denial

_HUB_KINDS = ("models--", "datasets--", "spaces--", "kernels--")
_TOKEN_FILES = ("token", "stored_tokens")


class Cache(NamedTuple):
    library: str
    #: A real path.
    root: str
    #: Whether it holds no token and no home, and so may be offered whole.
    is_apart: bool
    #: Whether a symlink leads there. A cell that may write at home could have made it.
    is_linked: bool


def find_caches(environ: Mapping[str, str]) -> list[Cache]:
    """Where each library would look if it ran in the host."""

    def setting(*names: str) -> str:
        text = next(filter(None, map(environ.get, names)), "")
        text = Template(text).safe_substitute(environ)
        return home(environ) + text[1:] if text.startswith("~/") else text

    caches = xdg(environ, "XDG_CACHE_HOME", ".cache")
    hub_home = setting("HF_HOME") or f"{caches}/huggingface"
    roots = [
        ("Hugging Face", setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or f"{hub_home}/hub"),
        ("torch", f"{setting('TORCH_HOME') or f'{caches}/torch'}/hub"),
        *(("NLTK", path) for path in (*setting("NLTK_DATA").split(":"), "~/nltk_data")),
    ]
    roots = [(name, home(environ) + p[1:] if p[:2] == "~/" else p) for name, p in roots]
    kept_out = (f"{hub_home}/token", setting("HF_TOKEN_PATH"), home(environ), caches)
    found = []
    for library, path in roots:
        if path[:1] == "/" and os.path.isdir(path):
            root = real_path(path)
            is_mixed = any(lies_in(real_path(p), {root}) for p in kept_out if p)
            # The person may have logged in under other settings than Jupyter has.
            has_token = any(os.path.lexists(f"{root}/{name}") for name in _TOKEN_FILES)
            is_linked = root != os.path.normpath(path)
            found.append(Cache(library, root, not (is_mixed or has_token), is_linked))
    return found


def variables(profile: Profile, environ: Mapping[str, str]) -> dict[str, str]:
    """What the notebook's worker is told of the caches. These are paths, and open nothing."""
    told, borrowed = {}, {}
    for library, root, is_apart, _ in find_caches(environ):
        level = profile.files.access(root).level
        if library == "NLTK":
            if environ.get("NLTK_DATA"):
                told["NLTK_DATA"] = environ["NLTK_DATA"]
        elif level == WRITE and library != "torch":
            told["HF_HUB_CACHE"] = root
        elif level == WRITE and os.path.basename(root) == "hub":
            told["TORCH_HOME"] = os.path.dirname(root)
        elif is_apart or library != "torch":
            parts = profile.files.by_folder.get(root, [])
            access = {"is_open": level >= READ, "open_parts": parts}
            borrowed[library] = {"root": root, "is_apart": is_apart, **access}
    if borrowed:
        told["PYSB_MODEL_CACHES"] = json.dumps({**borrowed, "is_online": _reaches_hub(profile)})
    return {name: text for name, text in told.items() if name not in profile.env.removed}


def _reaches_hub(profile: Profile) -> bool:
    if not profile.net:
        return False
    from pysb_kernel.policy.network_decisions import Destination, judge

    has_own_hub = "HF_ENDPOINT" in dict(profile.env.values)
    return has_own_hub or judge(profile.net, Destination("huggingface.co", 443)) is None


def offers(denial: "Denial", where: "Surroundings") -> "list[Choice]":
    """For a read in a cache: all of the cache, or one model of it if a token lies there too."""
    from pysb_kernel.policy.choice import Choice, key_of

    if key_of(denial) != "expose-ro":
        return []
    for library, root, is_apart, is_linked in find_caches(where.environ):
        inner = denial.target.removeprefix(root).strip("/")
        if not lies_in(denial.target, {root}) or "/." in f"/{inner}":
            continue
        if is_apart and is_linked:
            label = f"Read {printable(root)}, to which your {library} cache is linked"
            return [Choice(label, (f"expose-ro={root}",), denial.risk)]
        if is_apart:
            return [Choice(f"Read your {library} cache", (f"expose-ro={root}",), "low")]
        if (name := inner.partition("/")[0]).startswith(_HUB_KINDS):
            label = f"Read {printable(name.partition('--')[2].replace('--', '/'))} in your cache"
            return [Choice(label, (f"expose-ro={root}/{name}",), "low")]
    return []
