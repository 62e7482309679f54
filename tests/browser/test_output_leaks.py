"""In real JupyterLab, what outputs can reach under `safe`, and the same outputs under `trusted`."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

# Chromium connects as soon as a frame asks to navigate, before it consults the policy that then
# stops the request. docs/outputs.md states this limit.
CONNECTS_IN_SILENCE = {f"script navigation{how}" for how in ("", " by a link", " by open")}

# These leave `@MARK@` in the server's log, or in the browser's log of name look-ups.
API_CASES = {
    "api-by-script": script("fetch('/api/contents/@MARK@')"),
    "api-by-the-page": script("top.jupyterapp.serviceManager.contents.get('@MARK@')"),
    "api-by-an-image": show("text/html", "<img src='/api/contents/@MARK@'>"),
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
    name_log: str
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

    def network_log(self) -> str:
        return "".join(log.read_text() for log in self.folder.glob("chromium-*.json"))


@contextmanager
def running(
    server: JupyterServer, browser: EverydayChromium, listeners: Listeners, level: str
) -> Iterator[NotebookPage]:
    cells = {name: hostile.aimed(c, listeners.port(f"{level} {name}")) for name, c in CASES.items()}
    cells |= {n: c.replace("@MARK@", f"{level}-{n}") for n, c in (API_CASES | DNS_CASES).items()}
    (server.root / f"{level}.json").write_text(json.dumps(list(cells.values())))
    # An editor for each case would take most of the test's time, and a cell shows only 50 outputs.
    batches = [BATCH.format(level, start, start + 10) for start in range(0, len(cells), 10)]
    sources = [HARMLESS_SCRIPT, REWRITE, *batches]
    with server.notebook(
        browser, f"{level}.ipynb", [f"%%sandbox {level}\n{source}" for source in sources]
    ) as notebook:
        run_all(notebook)
        expect(notebook.page.locator(".jp-TrimmedOutputs")).to_have_count(0)
        yield notebook


def wait_until(notebook: NotebookPage, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        notebook.page.wait_for_timeout(100)


@pytest.fixture(scope="module")
def seen(tmp_path_factory: pytest.TempPathFactory) -> Seen:
    """The safe page stays open until the trusted one, opened after it, has done all it can."""
    folder = tmp_path_factory.mktemp("leaks")
    (folder / "sandbox.yaml").write_text(PROFILES)
    with (
        listening() as listeners,
        jupyter_server(folder, {"PYSB_CONFIG": str(folder / "sandbox.yaml")}) as server,
        sync_playwright() as playwright,
        running(server, browser := EverydayChromium(playwright, folder), listeners, "safe") as safe,
    ):
        sealed = safe.output(0).frame_locator("iframe").frame_locator("iframe")
        expect(sealed.locator("body")).to_contain_text("script ran", timeout=60_000)
        with running(server, browser, listeners, "trusted") as trusted:
            wait_until(trusted, lambda: {f"trusted {name}" for name in CASES} <= listeners.reached)
            sources = {"safe": safe.source(1), "trusted": trusted.source(1)}
    return Seen(listeners, server.log.read_text(), browser.network_log(), sources)


def names(reached: set[str], level: str) -> set[str]:
    return {name for name in CASES if f"{level} {name}" in reached}


# One test, so that parallel runs do not each start a browser.
def test_only_trusted_outputs_reach_out(seen: Seen, subtests: pytest.Subtests) -> None:
    with subtests.test("no safe output sends a byte"):
        assert names(seen.listeners.heard, "safe") == set()
    with subtests.test("no safe output connects, but by asking to navigate"):
        assert names(seen.listeners.reached, "safe") - CONNECTS_IN_SILENCE == set()
    with subtests.test("every trusted output connects"):
        missing = CASES.keys() - names(seen.listeners.reached, "trusted")
        assert not missing, ", ".join(sorted(missing))
    for cases, log in ((API_CASES, seen.server_log), (DNS_CASES, seen.name_log)):
        for name in cases:
            with subtests.test(name):
                found = [level for level in ("safe", "trusted") if f"{level}-{name}" in log]
                assert found == ["trusted"]
    with subtests.test("only a trusted cell rewrites itself"):
        assert seen.last_source == {
            "safe": f"%%sandbox safe\n{REWRITE}",
            "trusted": "rewritten = True",
        }
