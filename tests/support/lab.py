"""A real Jupyter server and a real Chromium, for tests that use the product as a person does.

    with jupyter_server(tmp_path) as server, chromium() as browser:
        with server.notebook(browser, "demo/a.ipynb", ["x = 1", "x + 1"]) as notebook:
            notebook.run(0)
            expect(notebook.run(1)).to_contain_text("2")

Starting a server and a browser takes seconds, so share them in a module-scoped fixture and give
each test a folder of its own under `server.root`.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import nbformat
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

PATIENCE_SECONDS = 90
App = Literal["lab", "notebook"]

_PANEL = "window.jupyterapp.shell.currentWidget"
# Other packages of the test environment bring these, which only slow the page down.
_UNWANTED_SERVER_EXTENSIONS = [
    "jupyter_lsp",
    *(
        f"nbgrader.server_extensions.{name}"
        for name in ("assignment_list", "course_list", "formgrader", "validate_assignment")
    ),
]
_CONFIGURATION = {
    "jupyter-config/labconfig/page_config.json": {
        "disabledExtensions": {"@jupyter/nbgrader": True}
    },
    "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings": {
        "fetchNews": "false",
        "checkForUpdates": False,
    },
    # Every cell stays in the page, so that a test can find one that is scrolled out of view.
    "settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings": {
        "windowingMode": "none"
    },
}


@contextmanager
def chromium() -> Iterator[Browser]:
    """The system's Chromium, headless, able to reach loopback only."""
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH: install Debian's chromium package"
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=[only_loopback, "--no-proxy-server"]
        )
        try:
            yield browser
        finally:
            browser.close()


@dataclass(frozen=True)
class NotebookPage:
    """A browser tab that shows one notebook."""

    page: Page
    path: Path

    def cell(self, index: int) -> Locator:
        return self.page.locator(".jp-NotebookPanel:visible .jp-Notebook .jp-Cell").nth(index)

    def output(self, index: int) -> Locator:
        return self.cell(index).locator(".jp-Cell-outputArea")

    def source(self, index: int) -> str:
        return str(self.evaluate(f"panel.model.cells.get({index}).sharedModel.getSource()"))

    def write(self, index: int, source: str) -> None:
        text = json.dumps(source)
        self.evaluate(f"panel.model.cells.get({index}).sharedModel.setSource({text})")

    def select(self, index: int) -> None:
        self.evaluate(f"panel.content.deselectAll(), panel.content.activeCellIndex = {index}")

    def start(self, index: int) -> None:
        """Run a cell without waiting for its reply."""
        self.select(index)
        self.evaluate("void app.commands.execute('notebook:run-cell')")

    def run(self, index: int) -> Locator:
        """Run a cell, wait for its reply, and return its output area."""
        self.select(index)
        self.command("notebook:run-cell")
        self.wait_until_idle()
        return self.output(index)

    def command(self, name: str, **arguments: Any) -> None:
        """Run one of the application's commands to its end."""
        call = f"app.commands.execute({json.dumps(name)}, {json.dumps(arguments)})"
        self.evaluate(f"{call}.then(() => null)")

    def evaluate(self, expression: str) -> Any:
        """JavaScript in the page, where `app` is the application and `panel` the notebook."""
        return self.page.evaluate(f"((app, panel) => ({expression}))(window.jupyterapp, {_PANEL})")

    def wait_until_idle(self) -> None:
        self.page.wait_for_function(
            f"""() => {{
                const kernel = window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel;
                return kernel?.connectionStatus === 'connected' && kernel.status === 'idle';
            }}"""
        )

    def restart_kernel(self) -> None:
        self.evaluate("panel.sessionContext.restartKernel()")
        self.wait_until_idle()

    def restart_and_run_all(self) -> None:
        """As from the Kernel menu. It waits for no cell."""
        self.evaluate("void app.commands.execute('notebook:restart-run-all')")
        self.page.locator(".jp-Dialog .jp-mod-accept").click()

    def reload(self) -> None:
        """Save the notebook and load the page again. The kernel lives on."""
        self.evaluate("panel.context.save()")
        self.page.reload()
        self.wait_until_idle()


@dataclass(frozen=True)
class JupyterServer:
    url: str
    token: str
    root: Path
    log: Path

    @contextmanager
    def notebook(
        self,
        browser: Browser,
        path: str,
        cells: Sequence[str | nbformat.NotebookNode],
        *,
        app: App = "lab",
        kernel: str = "pysb",
    ) -> Iterator[NotebookPage]:
        """Write a notebook at `path` under the root, open it, and wait for its kernel."""
        _write_notebook(self.root / path, cells, kernel)
        context = browser.new_context(viewport={"width": 1400, "height": 900})
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        # A workspace of its own, or JupyterLab would reopen the notebooks of earlier tests.
        view = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        try:
            page = context.new_page()
            page.on("dialog", lambda dialog: dialog.accept())
            page.goto(f"{self.url}{view}/{path}?token={self.token}")
            notebook = NotebookPage(page, self.root / path)
            notebook.wait_until_idle()
            yield notebook
        finally:
            headers = {"Authorization": f"token {self.token}"}
            for session in context.request.get(f"{self.url}api/sessions", headers=headers).json():
                if session["path"] == path:
                    address = f"{self.url}api/sessions/{session['id']}"
                    context.request.delete(address, headers=headers)
            context.close()


@contextmanager
def jupyter_server(
    folder: Path, environ: Mapping[str, str] | None = None
) -> Iterator[JupyterServer]:
    """Serve `folder`/root on loopback, with JupyterLab and Notebook, apart from the user's own."""
    root, log, token = folder / "root", folder / "server.log", secrets.token_hex(16)
    root.mkdir(parents=True, exist_ok=True)
    environment = _environment(folder) | {"JUPYTER_TOKEN": token} | dict(environ or {})
    for name, settings in _CONFIGURATION.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    with log.open("wb") as output:
        process = subprocess.Popen(
            _server_command(root), env=environment, stdout=output, stderr=output, cwd=root
        )
    try:
        yield JupyterServer(_wait_for_url(process, folder / "runtime", log), token, root, log)
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _server_command(root: Path) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={root}"),
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        *(f"--ServerApp.jpserver_extensions={name}=False" for name in _UNWANTED_SERVER_EXTENSIONS),
    ]


def _environment(folder: Path) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYSB_", "JUPYTER"))
    }
    private = {
        "JUPYTER_CONFIG_DIR": "jupyter-config",
        "JUPYTER_DATA_DIR": "jupyter-data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
        "XDG_CACHE_HOME": "cache",
        "XDG_CONFIG_HOME": "config",
        "XDG_STATE_HOME": "state",
    }
    return inherited | {name: str(folder / leaf) for name, leaf in private.items()}


def _wait_for_url(process: subprocess.Popen[bytes], runtime: Path, log: Path) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        # The server writes its address, and only then starts to listen.
        with suppress(FileNotFoundError, json.JSONDecodeError, ConnectionRefusedError):
            server = json.loads((runtime / f"jpserver-{process.pid}.json").read_text())
            socket.create_connection(("127.0.0.1", server["port"])).close()
            return str(server["url"])
        time.sleep(0.1)
    raise AssertionError(f"The Jupyter server did not start:\n{log.read_text()}")


def _write_notebook(file: Path, cells: Sequence[str | nbformat.NotebookNode], kernel: str) -> None:
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(c) if isinstance(c, str) else c for c in cells],
        metadata={"kernelspec": {"name": kernel, "display_name": kernel, "language": "python"}},
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, file)
