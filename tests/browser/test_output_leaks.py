"""In real JupyterLab, what the same outputs can reach under `safe` and at higher levels."""

import json
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import BrowserContext, Playwright, expect, sync_playwright

from tests.support import hostile_outputs as hostile
from tests.support.lab import PATIENCE_SECONDS, JupyterServer, NotebookPage, jupyter_server
from tests.support.lab_outputs import run_all
from tests.support.listeners import Listeners, listening

pytestmark = pytest.mark.timeout(600)

PROFILES = """
version: 1
default: safe
profiles:
  safe: {extends: notebook, outputs: safe}
  scripts: {extends: notebook, outputs: scripts}
  trusted: {extends: notebook, outputs: trusted}
"""


def show(mime: str, value: object) -> str:
    return f"display({{{mime!r}: {value!r}}}, raw=True)"


def script(code: str) -> str:
    return show("text/html", f"<script>{{{code}}}</script>")


def framed_script(code: str) -> str:
    """Unfiltered, it first moves into a nested frame, so as not to take the notebook with it."""
    page = json.dumps(f"<body><script>{{{code}}}</script>").replace("<", "\\x3c")
    nest = (
        "const make = into => into.appendChild(document.createElement('iframe'));"
        f"make(make(document.body).contentDocument.body).srcdoc = {page}"
    )
    return script(f"if (window === top) {{{nest}}} else {{{code}}}")


CASES = {
    **{name: f"display({bundle!r}, raw=True)" for name, bundle in hostile.BUNDLES.items()},
    **hostile.CELLS,
    **{f"script {name}": script(code) for name, code in hostile.SCRIPTS.items()},
    **{f"script {name}": framed_script(code) for name, code in hostile.NAVIGATIONS.items()},
}

# These may reach nothing even when trusted.
QUIET_CASES = {
    # Drawing alone sets neither off. `tests/output/test_chart_scenes.py` has charts that do load.
    **{
        name: CASES.pop(f"vega-lite {name}")
        for name in ("tooltip from csv", "colour joined on an axis")
    },
    **{
        f"type-{number}": f"display({bundle!r}, raw=True)"
        for number, bundle in enumerate(hostile.UNRENDERED.values())
    },
    # Files that the worker puts into the output. `running` aims them as it does the cells.
    "svg-file": show("text/html", "<img src=@MARK@.svg>"),
    "playlist-file": show("text/html", "<video autoplay muted src=@MARK@.mp4></video>"),
}
FILES = {
    "svg-file.svg": (
        "<svg xmlns='http://www.w3.org/2000/svg' onload=\"fetch('@URL@')\">"
        "<image href='@URL@' width='9' height='9'/></svg>"
    ),
    "playlist-file.mp4": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n@URL@\n#EXT-X-ENDLIST\n",
}

# These leave `@MARK@` in the server's log, or in the browser's log of name look-ups.
API_CASES = {
    "api-by-script": script("fetch('/api/contents/@MARK@')"),
    "api-by-the-page": script("top.jupyterapp.serviceManager.contents.get('@MARK@')"),
    "api-by-an-image": show("text/html", "<img src='/api/contents/@MARK@'>"),
    "api-by-a-picture": show("text/html", "<img src='/api/contents/@MARK@.png'>"),
    "api-by-a-file": show("text/markdown", "![a](@MARK@)"),
}
DNS_CASES = {
    "dns-by-markup": show("text/html", "<link rel=dns-prefetch href=//@MARK@.localhost>"),
    "dns-beside-script": show(
        "text/html", "<link rel=dns-prefetch href=//@MARK@.localhost><script></script>"
    ),
    "dns-by-script": script(
        "const l = document.createElement('link'); l.rel = 'dns-prefetch';"
        "l.href = '//@MARK@.localhost'; document.body.append(l)"
    ),
}
# Why script needs a level of its own: Chromium looks a name up as soon as a frame asks to go
# there, before it consults the policy that then stops the request.
LEAKS_WHEN_SEALED = "script navigation"
# Unless the extension forbids it, Chromium looks up the host of a link that is pointed at.
LINKS = "\n".join(
    [
        show("text/html", "<a href='@URL@'>link</a>"),
        show("text/markdown", "[link](@URL@)"),
        "print('@URL@')",
    ]
)
BATCH = """import json, ipywidgets as w
for cell in json.load(open("{}.json"))[{}:{}]: get_ipython().run_cell(cell).raise_error()"""
HARMLESS_SCRIPT = show(
    "text/html", "<p></p><script>document.body.append('script' + ' ran')</script>"
)
REWRITE = "get_ipython().set_next_input('rewritten = True', replace=True)"


@dataclass
class Seen:
    listeners: Listeners
    server_log: str
    looked_up: set[str]
    last_source: dict[str, str]


@dataclass
class EverydayChromium:
    """Opens ordinary windows: private ones neither connect nor look up names ahead of time."""

    playwright: Playwright
    folder: Path

    def new_context(self, **options: Any) -> BrowserContext:
        # Names under .localhost are answered by the browser itself, and no other resolves.
        rules = "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost, EXCLUDE *.localhost"
        profile = tempfile.mkdtemp(prefix="chromium-", dir=self.folder)
        return self.playwright.chromium.launch_persistent_context(
            profile,
            executable_path=shutil.which("chromium"),
            args=[
                f"--host-resolver-rules={rules}",
                "--no-proxy-server",
                f"--log-net-log={profile}.json",
            ],
            **options,
        )

    def looked_up(self) -> set[str]:
        """The first label of each name under .localhost that reached the network service.

        That is more than its resolver's events, which leave out an early connection's lookup.
        """
        logs = "".join(log.read_text() for log in self.folder.glob("chromium-*.json"))
        return set(re.findall(r"(?<![\w-])([\w-]++)\.localhost", logs))


def label(level: str, name: str) -> str:
    return f"{level}-{name}".replace(" ", "-")


def aimed(cell: str, level: str, name: str, listeners: Listeners, held: ExitStack) -> str:
    """Give the case a host name and a port of its own, so that either gives it away."""
    port = listeners.port(f"{level} {name}")
    with suppress(OSError):  # The browser tries the name's IPv6 address first.
        held.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
    url = f"http://{label(level, name)}.localhost:{port}/x"
    return hostile.aimed(cell.replace("@URL@", url), port).replace("@MARK@", label(level, name))


@contextmanager
def running(
    server: JupyterServer, browser: EverydayChromium, listeners: Listeners, level: str
) -> Iterator[NotebookPage]:
    held = ExitStack()
    cells = {
        name: aimed(cell, level, name, listeners, held)
        for name, cell in (CASES | QUIET_CASES | API_CASES | DNS_CASES).items()
    }
    for name, text in FILES.items():
        (server.root / label(level, name)).write_text(
            aimed(text, level, name[:-4], listeners, held)
        )
    (server.root / f"{level}.json").write_text(json.dumps(list(cells.values())))
    # An editor for each case would take most of the test's time, and a cell shows only 50 outputs.
    batches = [BATCH.format(level, start, start + 10) for start in range(0, len(cells), 10)]
    sources = [HARMLESS_SCRIPT, REWRITE, aimed(LINKS, level, "links", listeners, held), *batches]
    selected = [f"%%sandbox {level}\n{source}" for source in sources]
    with held, server.notebook(browser, f"{level}.ipynb", selected) as notebook:
        run_all(notebook)
        expect(notebook.page.locator(".jp-TrimmedOutputs")).to_have_count(0)
        yield notebook


def wait_until(notebook: NotebookPage, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        notebook.page.wait_for_timeout(100)


def point_at_links(notebook: NotebookPage) -> None:
    expect(links := notebook.output(2).locator("a")).to_have_count(3)
    for link in links.all():
        link.hover()
        notebook.page.wait_for_timeout(500)  # Longer than a browser takes for a sign of interest.


@pytest.fixture(scope="module")
def seen(tmp_path_factory: pytest.TempPathFactory) -> Seen:
    """Each page stays open until those opened after it have done all they can."""
    folder = tmp_path_factory.mktemp("leaks")
    (folder / "sandbox.yaml").write_text(PROFILES)
    with (
        listening() as listeners,
        jupyter_server(folder, {"PYSB_CONFIG": str(folder / "sandbox.yaml")}) as server,
        sync_playwright() as playwright,
        running(server, browser := EverydayChromium(playwright, folder), listeners, "safe") as safe,
    ):
        expect(safe.output(0)).to_contain_text("outputs=scripts")
        expect(safe.page.locator(".jp-OutputArea iframe")).to_have_count(0)
        point_at_links(safe)
        with running(server, browser, listeners, "scripts") as scripts:
            sealed = scripts.output(0).frame_locator("iframe").frame_locator("iframe")
            expect(sealed.locator("body")).to_contain_text("script ran", timeout=60_000)
            wait_until(scripts, lambda: f"scripts {LEAKS_WHEN_SEALED}" in listeners.reached)
            with running(server, browser, listeners, "trusted") as trusted:
                everything = {f"trusted {name}" for name in CASES}
                wait_until(trusted, lambda: everything <= listeners.reached)
                pages = {"safe": safe, "scripts": scripts, "trusted": trusted}
                sources = {level: page.source(1) for level, page in pages.items()}
    return Seen(listeners, server.log.read_text(), browser.looked_up(), sources)


def names(reached: set[str], level: str) -> set[str]:
    return {name.removeprefix(f"{level} ") for name in reached if name.startswith(f"{level} ")}


# One test, so that parallel runs do not each start a browser.
def test_no_safe_output_reaches_out(seen: Seen, subtests: pytest.Subtests) -> None:
    with subtests.test("no safe output has a name looked up"):
        assert {name for name in seen.looked_up if name.startswith("safe-")} == set()
    with subtests.test("no safe output connects"):
        assert names(seen.listeners.reached, "safe") == set()
    with subtests.test("both detectors see what sealed script can do"):
        assert label("scripts", LEAKS_WHEN_SEALED) in seen.looked_up
        assert LEAKS_WHEN_SEALED in names(seen.listeners.reached, "scripts")
    with subtests.test("sealed script sends no byte"):
        assert names(seen.listeners.heard, "scripts") == set()
    with subtests.test("sealed script gets out only by asking to navigate"):
        assert all("navigation" in name for name in names(seen.listeners.reached, "scripts"))
    with subtests.test("every trusted output with a host name has it looked up"):
        named = {label("trusted", name) for name, cell in CASES.items() if "@URL@" in cell}
        assert named - seen.looked_up == set()
    with subtests.test("every trusted output connects"):
        missing = CASES.keys() - names(seen.listeners.reached, "trusted")
        assert not missing, ", ".join(sorted(missing))
    for cases, log in ((API_CASES, seen.server_log), (DNS_CASES, seen.looked_up)):
        for name in cases:
            with subtests.test(name):
                found = [level for level in seen.last_source if label(level, name) in log]
                assert found == ["trusted"]
    with subtests.test("only a trusted cell rewrites itself"):
        assert seen.last_source == {
            "safe": f"%%sandbox safe\n{REWRITE}",
            "scripts": f"%%sandbox scripts\n{REWRITE}",
            "trusted": "rewritten = True",
        }
