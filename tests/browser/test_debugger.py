"""JupyterLab's own debugger and its widgets over subshells, used as a person uses them."""

import pytest
from playwright.sync_api import expect

from tests.support.desk import SESSION, button, click

pytestmark = pytest.mark.timeout(400)

MODULE = """\
def read(path):
    size = len(path)
    text = open(path).read()
    return text
"""
WATCH_FOR_FAILURES = """(
    window.failures = [],
    panel.sessionContext.session.kernel.anyMessage.connect((_, {msg}) => {
        if (msg.content.success === false) window.failures.push(msg.content);
    })
)"""


@pytest.fixture(autouse=True)
def comms_over_subshells(desk):
    """The default of some versions of JupyterLab. The `pysb` comm then uses one too."""
    plugin = "@jupyterlab/apputils-extension/kernels-settings"
    settings = desk.server.root.parent / f"settings/{plugin}.jupyterlab-settings"
    settings.write_text('{"commsOverSubshells": "perCommTarget"}')


def step(notebook, command, place):
    notebook.command(f"debugger:{command}")
    expect(notebook.page.locator(".jp-DebuggerCallstack-body li").first).to_contain_text(place)


def test_stepping_into_a_module_meets_a_denial_and_goes_on_once_it_is_accepted(desk):
    (desk.folder / "helper.py").write_text(MODULE)
    cell = "path = '../data/a.txt'\ngot = helper.read(path)\nprint(got)"
    with desk.open("import helper", cell) as notebook:
        page = notebook.page
        notebook.evaluate(WATCH_FOR_FAILURES)
        notebook.run(0)  # Until the kernel has answered, the button is drawn but does nothing.
        expect(button(page, "Enable Debugger")).to_be_enabled()
        click(page, "Enable Debugger")
        gutter = notebook.cell(1).locator(".cm-gutter.cm-breakpoint-gutter")
        line = notebook.cell(1).locator(".cm-line").nth(1)
        expect(gutter).to_be_visible()
        box, row = gutter.bounding_box(), line.bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, row["y"] + row["height"] / 2)
        expect(page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)

        notebook.start(1)
        expect(notebook.cell(1).locator(".jp-DebuggerEditor-highlight")).to_contain_text("got =")
        step(notebook, "stepIn", "helper.py:2")
        step(notebook, "next", "helper.py:3")
        variables = page.locator(".jp-DebuggerVariables-body:visible")
        expect(variables).to_contain_text("size")
        expect(variables).to_contain_text("13")
        expect(page.locator(".jp-DebuggerEditor-highlight:visible").last).to_contain_text("open(")

        notebook.command("debugger:next")
        notebook.command("docmanager:open", path=f"{desk.name}/work/n.ipynb")
        click(notebook.cell(1).locator(".pysb-card[data-status='held']"), SESSION)
        expect(variables).to_contain_text("text of a")

        notebook.command("debugger:continue")
        notebook.command("docmanager:open", path=f"{desk.name}/work/n.ipynb")
        expect(notebook.output(1)).to_contain_text("text of a")
        expect(page.locator(".jp-DebuggerCallstack-body li")).to_have_count(0)
        assert page.evaluate("window.failures") == []


def test_a_button_stops_the_cell_that_is_running(desk):
    cells = [
        "import ipywidgets, time\npressed = []\nstop = ipywidgets.Button(description='Enough')\n"
        "stop.on_click(pressed.append)\nstop",
        "print('going', flush=True)\nwhile not pressed: time.sleep(0.05)\nprint('stopped')",
    ]
    with desk.open(*cells) as notebook:
        notebook.run(0)
        notebook.start(1)
        expect(notebook.output(1)).to_contain_text("going")
        click(notebook.output(0), "Enough")
        expect(notebook.output(1)).to_contain_text("stopped")
