"""The extension, used as a person uses it: in real JupyterLab and Notebook, on real kernels."""

import json
import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.desk import (
    SESSION,
    button,
    card,
    choose,
    click,
    denied,
    held,
    press,
    section,
    settings_file,
)
from tests.support.kernels import DENIAL, wait_until
from tests.support.lab import jupyter_server

pytestmark = pytest.mark.timeout(400)


def allow(notebook, index, rule, scope, result):
    question = held(notebook, index)
    choose(question, rule)
    click(question, scope)
    expect(notebook.output(index)).to_contain_text(result)
    notebook.wait_until_idle()


@pytest.mark.parametrize("app", ["lab", pytest.param("notebook", marks=pytest.mark.slow)])
def test_each_scope_lasts_as_long_as_it_says_and_variables_survive(desk, app):
    reads = [f"print(kept,\n  open('../data/{name}.txt').read())" for name in "abc"]
    a, b, c = (f"expose-ro={desk.data}/{name}.txt" for name in "abc")
    with desk.open("kept = 41 + 1", *reads, app=app) as notebook:
        notebook.run(0)
        allow(notebook, 1, a, "Allow once", "42 text of a")
        for text in ("Allowed once", a, "line 2", "profile notebook"):
            expect(card(notebook, 1)).to_contain_text(text)
        allow(notebook, 2, b, SESSION, "42 text of b")
        allow(notebook, 3, c, "Save to profile", "42 text of c")
        held(notebook, 1)
        notebook.command("notebook:interrupt-kernel")
        expect(notebook.output(1)).to_contain_text("Traceback")
        notebook.wait_until_idle()
        assert "c.txt" in (desk.folder / "sandbox.yaml").read_text()
        expect(section(notebook, "Rules in force")).to_contain_text(
            re.compile(r"c\.txt.*sandbox\.yaml:\d+")
        )

        notebook.reload()
        expect(card(notebook, 1)).to_have_attribute("data-status", "open")
        expect(notebook.run(2)).to_contain_text("42 text of b")
        expect(section(notebook, "Session grants")).to_contain_text("b.txt")

        notebook.restart_kernel()
        expect(card(notebook, 1)).to_have_attribute("data-status", "inert")
        expect(section(notebook, "Session grants")).not_to_contain_text("b.txt")
        notebook.run(0)
        expect(notebook.run(3)).to_contain_text("42 text of c")
        allow(notebook, 2, b, "Allow once", "42 text of b")


@pytest.mark.slow
def test_a_held_call_whose_card_is_lost_in_a_flood_can_still_be_answered(lab, tmp_path):
    limit = {"ZMQChannelsWebsocketConnection": {"iopub_msg_rate_limit": 1, "rate_limit_window": 30}}
    (tmp_path / "jupyter-config").mkdir()
    (tmp_path / "jupyter-config/jupyter_server_config.json").write_text(json.dumps(limit))
    (tmp_path / "a.txt").write_text("text of a")
    cell = "for n in range(60): display(n)\nprint(open('../a.txt').read())"
    with (
        jupyter_server(tmp_path) as server,
        server.notebook(lab[1], "n.ipynb", [cell]) as notebook,
    ):
        waiting = section(notebook, "Waiting for you")
        expect(notebook.cell(0).locator(".pysb-badge")).to_be_visible()
        notebook.start(0)
        expect(notebook.output(0)).to_contain_text("IOPub message rate exceeded")
        click(waiting, "Allow once")
        expect(notebook.output(0)).to_contain_text("text of a")


def test_a_denial_that_an_output_widget_captured_is_accepted_through_a_dialog(desk, profiles):
    cell = (
        "import ipywidgets\ndisplay(out := ipywidgets.Output())\n"
        "with out: print(open('../data/{}.txt').read())"
    ).format
    with desk.open(cell("a"), f"%%sandbox failing\n{cell('b')}") as notebook:
        dialog = notebook.page.locator(".jp-Dialog")
        notebook.start(0)
        captured = notebook.cell(0).locator(".widget-output .pysb-card")
        expect(captured.get_by_role("button")).to_have_text(["Review…", "Refuse"])
        click(captured, "Review…")
        expect(dialog.locator("li code")).to_contain_text([f"expose-ro={desk.data}"])
        click(dialog, "Allow once")
        expect(notebook.output(0)).to_contain_text("text of a")

        # Once the cell has ended, the widget's outputs come back from the worker, less the card.
        notebook.wait_until_idle()
        expect(notebook.run(1)).to_contain_text("To allow it")
        click(notebook.cell(1).locator(".pysb-strip"), "Review 1 denial…")
        expect(dialog.locator("li code")).to_contain_text([f"expose-ro={desk.data}"])
        click(dialog, "Allow once")
        expect(notebook.output(1)).to_contain_text("text of b")
        expect(notebook.page.locator(".pysb-strip .pysb-action")).to_have_count(0)


def test_a_folder_or_all_rules_are_accepted_together_and_revoked(desk, failing):
    cell = (
        "for name in 'data/a', 'more/b':\n"
        "    try: print(open(f'../{name}.txt').read())\n"
        "    except OSError: pass"
    )
    (more := desk.data.with_name("more")).mkdir()
    (desk.data / "b.txt").rename(more / "b.txt")
    with desk.open(cell) as notebook:
        notebook.run(0)
        click(notebook.cell(0), "Allow all 2…")
        dialog = notebook.page.locator(".jp-Dialog")
        expect(dialog.locator("li code")).to_have_text(
            [f"expose-ro={desk.data}", f"expose-ro={more}"]
        )
        click(dialog, "Allow once")
        expect(notebook.output(0)).to_have_text("text of a\ntext of b")

        notebook.run(0)
        first = card(notebook, 0).first
        first.get_by_label("Then run again").uncheck()
        expect(first.locator(".pysb-rule")).to_have_text(f"expose-ro={desk.data}")
        click(first, SESSION)
        expect(first).to_contain_text("Allowed for this session")
        click(card(notebook, 0).last, "Allow once")
        expect(card(notebook, 0).last).to_contain_text("Allowed once")
        click(first, "Run again")
        expect(notebook.output(0)).to_have_text("text of a\ntext of b")
        wait_until(lambda: settings_file(desk).exists(), "the setting to be stored")

        click(section(notebook, "Session grants"), "Revoke")
        expect(section(notebook, "Session grants")).to_contain_text("Nothing is allowed")
        notebook.run(0)
        expect(card(notebook, 0)).to_have_count(2)

        log = section(notebook, "Decision log")
        log.get_by_label("Filter the log").fill("revoked notebook")
        expect(log.locator("li")).to_have_text([re.compile(f"revoked.*expose-ro={desk.data}$")])


def test_the_keyboard_picks_a_profile_and_allows_and_budgets_are_shown(desk, failing):
    loop = "for n in range(250): pass"
    cells = loop, f"%%sandbox untrusted in=a out=b\n{loop}", "print(open('../data/a.txt').read())"
    with desk.open(*cells) as notebook:
        page, menu = notebook.page, notebook.page.locator(".pysb-picker")
        expect(page.locator(".pysb-badge")).to_have_text(["notebook", "untrusted", "notebook"])
        provider = page.locator("#jp-main-statusbar .pysb-status")
        expect(provider).to_have_text(re.compile("^(landlock|bwrap|unshare)$"))

        press(notebook, 0, "s", "p")
        menu.get_by_text("metered").click()
        expect(notebook.cell(0).locator(".pysb-badge")).to_have_text("metered")
        assert notebook.source(0) == f"%%sandbox metered\n{loop}"
        notebook.run(0)
        expect(notebook.cell(0).locator(".pysb-meter")).to_have_text(
            [re.compile(r"time .*s of 60 s"), "iterations 250 of 1K"]
        )
        press(notebook, 0, "s", "p", "ArrowDown", "Enter")
        expect(notebook.cell(0).locator(".pysb-badge")).to_have_text("notebook")
        assert notebook.source(0) == loop

        notebook.cell(1).locator(".pysb-badge").click()
        menu.get_by_text("calculator").click()
        assert notebook.source(1) == f"%%sandbox calculator in=a out=b\n{loop}"
        for choice, name in (("Default (notebook)", "notebook"), ("untrusted", "untrusted")):
            notebook.cell(1).locator(".pysb-badge").click()
            menu.get_by_text(choice).click()
            assert notebook.source(1) == f"%%sandbox {name} in=a out=b\n{loop}"

        notebook.write(0, "kept = 1")
        notebook.run(0)
        notebook.write(0, "while True: pass")
        for limit, value in (("Memory Limit", "2GB"), ("Time Limit", "Other…")):
            notebook.cell(0).locator(".pysb-badge").click()
            menu.get_by_text(limit).click()
            page.locator(".pysb-picker-limits").get_by_text(value).click()
        page.locator(".jp-Dialog input").fill("1 s")
        page.keyboard.press("Enter")
        expect(notebook.cell(0).locator(".pysb-badge")).to_have_text("notebook · 1s · 2GB")
        assert notebook.source(0) == "%%sandbox memory=2GB timeout=1s\nwhile True: pass"
        expect(denied(notebook, 0)).to_contain_text("first line")
        notebook.write(0, "print(kept)")
        expect(notebook.run(0)).to_have_text("1")

        expect(button(denied(notebook, 2), "Allow once")).to_be_enabled()
        button(card(notebook, 2), "Allow once").press("Enter")
        expect(notebook.output(2)).to_have_text("text of a")
        denied(notebook, 2)
        press(notebook, 2, "s", "a")
        button(page.locator(".jp-Dialog"), SESSION).press("Enter")
        expect(notebook.output(2)).to_have_text("text of a")

        notebook.command("notebook:insert-cell-below")
        expect(page.locator(".pysb-badge")).to_have_count(4)
        notebook.command("apputils:activate-command-palette")
        page.keyboard.type("sandbox panel")
        page.locator(".lm-CommandPalette-item", has_text="Show the Sandbox Panel").click()
        expect(page.locator(".pysb-panel")).to_be_visible()


def saved_card(denial_id):
    data = {DENIAL: {"id": denial_id, "rule": "expose-ro=/harmless", "message": "<b>harmless</b>"}}
    output = nbformat.v4.new_output("display_data", data=data)
    return nbformat.v4.new_code_cell("pass", outputs=[output])


def test_a_saved_or_imitated_card_grants_nothing_and_disguises_nothing(desk, failing):
    name = "<img src=x>\u202etxt.a\n\u200b"
    (desk.data / name).write_text("")
    forging = f"display({{{DENIAL!r}: {{'id': 'x'}}, 'text/plain': 'imitation'}}, raw=True)"
    cells = saved_card("0" * 24), saved_card(["odd"]), f"open({'../data/' + name!r})", forging
    with desk.open(*cells) as notebook:
        real = denied(notebook, 2)
        shown = f"expose-ro={desk.data}/<img src=x>U+202Etxt.aU+000AU+200B"
        real.get_by_role("radio").last.check()
        expect(real.locator(".pysb-rule")).to_have_text(shown)
        expect(real.locator("img")).to_have_count(0)
        for index in (0, 1):
            expect(card(notebook, index)).to_have_attribute("data-status", "inert")
            expect(card(notebook, index).locator("button")).to_have_count(0)
            expect(card(notebook, index)).not_to_contain_text("harmless")

        output = "panel.model.cells.get({}).outputs".format
        live_id = notebook.evaluate(f"{output(2)}.toJSON().find(o => o.data).data[{DENIAL!r}].id")
        disguise = json.dumps(saved_card(live_id).outputs[0])
        notebook.evaluate(f"{output(0)}.set(0, {disguise})")
        expect(card(notebook, 0).locator(".pysb-title")).to_contain_text(shown.partition("=")[2])

        expect(notebook.run(3)).to_contain_text("imitation")
        expect(card(notebook, 3).locator("button")).to_have_count(0)

        # As a link in an output would, which can name any command.
        notebook.evaluate("void app.commands.execute('pysb:learn', {on: true})")
        expect(notebook.page.locator(".jp-Dialog")).to_contain_text("Start learning?")
        expect(button(notebook.page.locator(".jp-Dialog"), "Cancel")).to_be_focused()
        notebook.page.keyboard.press("Enter")
        expect(notebook.page.locator(".jp-Dialog")).to_have_count(0)
        denied(notebook, 2)


def test_another_kernel_is_left_alone_and_can_be_exchanged_for_ours(desk):
    with desk.open(saved_card("0" * 24), "open('../data/a.txt')", kernel="python3") as notebook:
        notebook.command("pysb:show-panel")
        expect(notebook.page.locator("#pysb-panel")).to_contain_text("No sandbox")
        expect(card(notebook, 0)).to_have_attribute("data-status", "inert")
        expect(notebook.page.locator(".pysb-badge, .pysb-status")).to_have_count(0)

        notebook.evaluate("panel.sessionContext.changeKernel({name: 'pysb'}).then(() => null)")
        expect(notebook.page.locator(".pysb-badge")).to_have_count(2)
        held(notebook, 1)


def shields(notebook):
    return notebook.page.locator("[data-icon='pysb-kernel:shield']:visible")


def test_the_shield_is_for_the_current_tab_alone(desk):
    (desk.folder / "a.py").touch()
    nbformat.write(nbformat.v4.new_notebook(), desk.folder / "other.ipynb")
    folder, plain = f"{desk.name}/work", {"name": "python3"}
    others = [
        ("console:create", {"basePath": folder, "kernelPreference": plain}),
        ("docmanager:open", {"path": f"{folder}/other.ipynb", "kernel": plain}),
        ("docmanager:open", {"path": f"{folder}/a.py"}),
    ]
    with desk.open("pass") as notebook:
        page, own = notebook.page, json.dumps(notebook.evaluate("panel.id"))
        status = page.locator("#jp-main-statusbar .pysb-status")
        notebook.command("pysb:show-panel")
        for command, arguments in others:
            expect(status).to_be_visible()
            expect(page.locator("#pysb-panel")).to_contain_text("n.ipynb")
            expect(shields(notebook)).to_have_count(4)  # Badge, toolbar, status bar, side tab.
            notebook.command(command, **arguments)
            said = "No sandbox" if "kernel" in str(arguments) else "n.ipynb (not the current tab)"
            expect(page.locator("#pysb-panel")).to_contain_text(said)
            expect(shields(notebook)).to_have_count(0)
            notebook.evaluate(f"app.shell.activateById({own})")

        # Side by side, the notebook keeps the shields that are inside it.
        expect(status).to_be_visible()
        notebook.command("console:create", kernelPreference=plain, insertMode="split-right")
        expect(status).to_have_count(0)
        expect(shields(notebook)).to_have_count(2)
        for kernel in page.evaluate(
            "Array.from(jupyterapp.serviceManager.sessions.running(), session => session.id)"
        ):
            notebook.evaluate(f"app.serviceManager.sessions.shutdown({kernel!r})")
        expect(shields(notebook)).to_have_count(0)


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_the_shield_goes_with_a_change_of_kernel(desk, app):
    with desk.open("open('../data/a.txt')", app=app) as notebook:
        held(notebook, 0)
        expect(section(notebook, "Rules in force")).to_be_visible()
        expect(shields(notebook).first).to_be_visible()
        notebook.evaluate("panel.sessionContext.changeKernel({name: 'python3'}).then(() => null)")
        expect(notebook.page.locator("#pysb-panel")).to_contain_text("No sandbox")
        expect(shields(notebook)).to_have_count(0)
        expect(notebook.page).not_to_have_title(re.compile("Waiting"))
