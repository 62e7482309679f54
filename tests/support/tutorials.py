"""Other projects' tutorials: which ones, and the environment that has their libraries."""

import fcntl
import hashlib
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(__file__).parents[2] / "build" / "tutorials"


@dataclass(frozen=True)
class Release:
    """A source distribution. `folders` are copied for each run; the first has the notebooks."""

    name: str
    version: str
    sha256: str
    folders: tuple[str, ...]
    notebooks: tuple[str, ...]


RELEASES = (
    Release(
        "ipython",
        "8.12.3",
        "3910c4b54543c2ad73d06579aa771041b7d5707b033bd488669b4cf544e3b363",
        ("examples/IPython Kernel", "examples/images"),
        (
            "Animations Using clear_output",
            "Beyond Plain Python",
            "Capturing Output",
            "Custom Display Logic",
            "Importing Notebooks",
            "Rich Output",
            "Third Party Rich Output",
            "Trapezoid Rule",
            "Updating Displays",
            "Working With External Code",
        ),
    ),
    Release(
        "lasio",
        "0.31",
        "5dd3c4baa3f2c89bc95ca8e052dc37fe86363c687199c93fd0fae80c597e63e5",
        ("notebooks", "tests/examples"),
        (
            "basic example of reading a LAS file",
            "build LAS file from scratch",
            "reading header information from a LAS file",
            "set logging level for lasio",
            "using lasio with pandas DataFrame",
        ),
    ),
    Release(
        "petl",
        "1.8.2",
        "c1fbb1a421a60da19c6b4faabe5811e7ca791b396be833a5dad7ee367af4b13f",
        ("examples",),
        ("notes/20150319 resolve conflicts", "notes/20150331 split null", "repr_html"),
    ),
    Release(
        "control",
        "0.10.2",
        "d0cf63f6cfb68a4c8e827c26c3744d129e9777fedc9a5d86ca4740548f23a98b",
        ("examples",),
        ("interconnect_tutorial", "repr_gallery", "simulating_discrete_nonlinear", "stochresp"),
    ),
    Release(
        "pvlib",
        "0.16.1",
        "58c435f93be516bcedf53dc3a49b2079e9e00af373f5c052cb7cf8d2b973ce62",
        ("docs/tutorials",),
        ("atmosphere", "tmy"),
    ),
    Release(
        "seaborn",
        "0.13.2",
        "93e60a40988f4d65e9f4885df477e2fdaff6b73a9ded434c1ab356dd57eefff7",
        ("doc/_tutorial",),
        ("aesthetics", "error_bars"),
    ),
    Release(
        "emcee",
        "3.1.6",
        "11af4daf6ab8f9ca69681e3c29054665db7bbd87fd4eb8e437d2c3a1248c637d",
        ("docs/tutorials",),
        ("quickstart",),
    ),
    Release(
        "lmfit",
        "1.3.4",
        "3c22c28c43f717f6c5b4a3bd81e893a2149739c26a592c046f2e33c23cfbe497",
        ("examples",),
        ("discuss_model_eval_uncertainty",),
    ),
    Release(
        "nbsphinx",
        "0.9.8",
        "d0765908399a8ee2b57be7ae881cf2ea58d66db3af7bbf33e6eb48f83bea5495",
        ("doc",),
        ("code-cells",),
    ),
    Release(
        "pint",
        "0.24.4",
        "35275439b574837a6cd3020a5a4a73645eb125ce4152a73a2f126bf164b91b80",
        ("docs/user",),
        ("numpy",),
    ),
    Release(
        "xarray",
        "2026.9.0",
        "6abc69694c22fa1f0fb2f357ff4e41d88beb4477ed71091f944b7dbf67ed54fe",
        ("doc/examples",),
        ("weather-data",),
    ),
)
# IPython's tutorials run on the IPython that the kernel has, and nbsphinx's does not import it.
LIBRARIES = (
    *(f"{r.name}=={r.version}" for r in RELEASES if r.name not in ("ipython", "nbsphinx")),
    "openpyxl==3.1.5",
)


@contextmanager
def _alone(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def unpacked(release):
    """Return the folder of the release's source. pip checks the hash before it runs any of it."""
    folder = CACHE / f"{release.name}-{release.version}"
    with _alone(release.name), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not folder.exists():
            pin = Path(scratch, "requirements.txt")
            pin.write_text(f"{release.name}=={release.version} --hash=sha256:{release.sha256}")
            _pip("download", "--no-deps", "--no-binary", release.name, "-d", scratch, "-r", pin)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(scratch)
            Path(scratch, folder.name).rename(folder)
    return folder


def python_with_libraries():
    """Return the Python of an environment that adds LIBRARIES to this one, and leaves it alone."""
    key = hashlib.sha256(repr((sys.prefix, LIBRARIES)).encode()).hexdigest()[:12]
    folder = CACHE / f"environment-{key}"
    python = folder / "bin" / "python"
    with _alone("environment"):
        if not (folder / "complete").exists():
            venv.create(folder, clear=True, symlinks=True)
            packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
            ours = sysconfig.get_path("purelib")
            added = [path.read_text() for path in Path(ours).glob("*.pth")]
            (packages / "tests.pth").write_text("\n".join([ours, *added]))
            (folder / "share").mkdir()
            (folder / "share" / "jupyter").symlink_to(Path(sys.prefix, "share", "jupyter"))
            _pip("--python", python, "install", *LIBRARIES)
            (folder / "complete").touch()
    return python
