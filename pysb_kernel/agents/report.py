"""What a model is told: how the sandbox works, and what a run gave."""

from contextlib import suppress
from importlib import metadata

from pysb_kernel.api.results import Result
from pysb_kernel.api.text import plain
from pysb_kernel.policy.exposure import WRITE
from pysb_kernel.policy.profile import KEYS, Profile
from pysb_kernel.policy.work_folder import WorkFolder

#: A model would look for these. A list of all that is installed would run to pages.
_WELL_KNOWN = """
    numpy pandas polars pyarrow duckdb scipy scikit-learn statsmodels sympy networkx xarray
    matplotlib seaborn plotly altair pillow opencv-python torch jax tensorflow transformers
    openpyxl python-docx pypdf beautifulsoup4 lxml requests httpx
"""

HOW_IT_WORKS = (
    "Run Python code in a sandbox, as a notebook cell. Variables last from call to call, and the "
    "last expression is shown. If the sandbox refuses something, the reply says what, and which "
    "rule would allow it. Only a person can add a rule: find another way, or ask them."
)


def surroundings(profile: Profile, folder: str) -> str:
    """The folder, the packages and the limits, for a tool's description."""
    if WorkFolder.of(profile, folder):
        place = "The working folder is private and writable, and ends with the session."
    elif profile.files.access(folder, ()).level >= WRITE:
        place = f"The working folder is {folder}, and is writable."
    else:
        writable = ", or ".join(["tempfile.gettempdir()", *sorted(profile.files.writable)[:10]])
        place = f"The working folder is {folder}. It is not writable: write in {writable}."
    keys = [KEYS[name] for name in ("eval-timeout", "max-memory", "max-disk")]
    values = [(key, key.value_in(profile, effective=True)) for key in keys]
    limits = [f"{key.name} {key.type.show(value)}" for key, value in values if value]
    limits.append("network only where a rule allows it" if profile.net else "no network")
    packages = ", ".join(_installed()) or "only the standard library"
    return plain(f"{place} Installed: {packages}. Limits: {', '.join(limits)}.")


def _installed() -> list[str]:
    found = []
    for name in _WELL_KNOWN.split():
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def value_text(result: Result) -> str | None:
    shown = [o["data"] for o in result.outputs if o["output_type"] == "execute_result"]
    return plain(str(shown[-1].get("text/plain", ""))) if shown else None


def as_text(result: Result) -> str:
    return result.text or "The code ran and showed nothing."
