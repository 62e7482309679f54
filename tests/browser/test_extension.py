"""The extension, used as a person uses it: in real JupyterLab and Notebook, on real kernels."""

import json
import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import Browser, expect

from tests.support.kernels import DENIAL, wait_until
from tests.support.lab import JupyterServer, chromium, jupyter_server

pytestmark = pytest.mark.timeout(400)

REPOSITORY = Path(__file__).parents[2]
USER_PROFILES = """\
version: 1
profiles:
  asking: {extends: notebook, on-denial: ask}
  metered: {extends: notebook, eval-timeout: 60s, eval-max-iterations: 1000}
"""


@dataclass(frozen=True)
class Desk:
    """One test's folders: the notebook's, and `data` beside it, which no profile exposes."""

    server: JupyterServer
    browser: Browser
    name: str

    @property
    def folder(self) -> Path:
        return self.server.root / self.name / "work"

    @property
    def data(self) -> Path:
        return self.server.root / self.name / "data"

    def open(self, *cells, **options):
        return self.server.notebook(self.browser, f"{self.name}/work/n.ipynb", cells, **options)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    hook = runpy.run_path(str(REPOSITORY / "labextension/hatch_build.py"))
    stamp = Path(sys.prefix, hook["INSTALLED_AS"], hook["STAMP"])
    assert stamp.exists() and stamp.read_text() == hook["digest"](REPOSITORY, hook["SOURCES"]), (
        "The installed extension is missing or out of date: run `pip install -e .` with npm on PATH"
    )
    folder = tmp_path_factory.mktemp("lab")
    with jupyter_server(folder) as server, chromium() as browser:
        yield server, browser


@pytest.fixture
def desk(lab, tmp_path):
    desk = Desk(*lab, tmp_path.name)
    desk.folder.mkdir(parents=True)
    desk.data.mkdir()
    for name in "abc":
        (desk.data / f"{name}.txt").write_text(f"text of {name}")
    yield desk
    user_file(desk).unlink(missing_ok=True)
    settings_file(desk).unlink(missing_ok=True)


@pytest.fixture
def profiles(desk):
    user_file(desk).parent.mkdir(parents=True, exist_ok=True)
    user_file(desk).write_text(USER_PROFILES)


def user_file(desk):
    return desk.server.root.parent / "config/pysb-kernel/sandbox.yaml"


def settings_file(desk):
    return desk.server.root.parent / "settings/pysb-kernel/plugin.jupyterlab-settings"


def card(notebook, index):
    return notebook.cell(index).locator(".pysb-card")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def click(within, name):
    button(within, name).click()


def section(notebook, title):
    notebook.command("pysb:show-panel")
    return notebook.page.locator(f".pysb-section[aria-label='{title}']")


def press(notebook, index, *keys):
    expect(notebook.cell(index).locator(".pysb-badge")).to_be_visible()
    notebook.cell(index).locator(".jp-InputPrompt").click()
    for key in keys:
        notebook.page.keyboard.press(key)


def denied(notebook, index):
    notebook.run(index)
    expect(card(notebook, index)).to_have_attribute("data-status", "open")
    return card(notebook, index)


def allow(notebook, index, choice, result):
    click(denied(notebook, index), choice)
    expect(notebook.output(index)).to_contain_text(result)
    expect(card(notebook, index)).to_have_count(0)


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_each_scope_lasts_as_long_as_it_says_and_variables_survive(desk, app):
    reads = [f"print(kept,\n  open('../data/{name}.txt').read())" for name in "abc"]
    with desk.open("kept = 41 + 1", *reads, app=app) as notebook:
        notebook.run(0)
        first = denied(notebook, 1)
        for text in (f"expose-ro={desk.data}/a.txt", "line 2", "Low risk", "profile notebook"):
            expect(first).to_contain_text(text)
        allow(notebook, 1, "Allow once", "42 text of a")
        denied(notebook, 1)
        allow(notebook, 2, "For this session", "42 text of b")
        allow(notebook, 3, "Save to profile", "42 text of c")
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
        allow(notebook, 2, "Allow once", "42 text of b")


def test_a_held_call_goes_on_from_where_it_stood_or_fails(desk, profiles):
    cell = "%%sandbox asking\nruns.append(1)\nprint(open('../data/a.txt').read(), len(runs))"
    native = "%%sandbox asking\n!cat ../data/b.txt"
    with desk.open("runs = []", cell, native) as notebook:
        notebook.run(0)
        notebook.start(1)
        expect(card(notebook, 1)).to_contain_text("Waiting for you")
        expect(notebook.page.locator("#jp-main-statusbar")).to_contain_text("1 waiting")
        expect(notebook.page.locator("#jp-main-statusbar")).to_contain_text("Busy")
        click(card(notebook, 1), "Allow once")
        expect(notebook.output(1)).to_contain_text("text of a 1")
        expect(card(notebook, 1)).to_contain_text("Allowed once")

        for end in (
            lambda: click(card(notebook, 1), "Refuse"),
            lambda: notebook.command("notebook:interrupt-kernel"),
        ):
            notebook.wait_until_idle()
            notebook.start(1)
            expect(card(notebook, 1)).to_have_attribute("data-status", "held")
            end()
            expect(notebook.output(1)).to_contain_text("Traceback")
            expect(card(notebook, 1)).to_have_attribute("data-status", "open")

        notebook.start(2)
        expect(card(notebook, 2)).to_have_attribute("data-status", "held")
        notebook.evaluate("panel.context.save()")
        notebook.page.reload()
        notebook.page.locator("#jp-main-statusbar .pysb-status").click()
        click(section(notebook, "Waiting for you"), "For this session")
        notebook.wait_until_idle()
        expect(notebook.run(2)).to_contain_text("text of b")


@pytest.mark.slow
def test_a_held_call_whose_card_is_lost_in_a_flood_can_still_be_answered(lab, tmp_path):
    limit = {"ZMQChannelsWebsocketConnection": {"iopub_msg_rate_limit": 1, "rate_limit_window": 30}}
    (tmp_path / "jupyter-config").mkdir()
    (tmp_path / "jupyter-config/jupyter_server_config.json").write_text(json.dumps(limit))
    (tmp_path / "profiles.yaml").write_text(USER_PROFILES)
    (tmp_path / "a.txt").write_text("text of a")
    cell = "%%sandbox asking\nfor n in range(60): display(n)\nprint(open('../a.txt').read())"
    with (
        jupyter_server(tmp_path, {"PYSB_CONFIG": str(tmp_path / "profiles.yaml")}) as server,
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
    with desk.open(f"%%sandbox asking\n{cell('a')}", cell("b")) as notebook:
        dialog = notebook.page.locator(".jp-Dialog")
        notebook.start(0)
        captured = notebook.cell(0).locator(".widget-output .pysb-card")
        expect(captured.get_by_role("button")).to_have_text(["Review…", "Refuse"])
        click(captured, "Review…")
        expect(dialog.locator("li code")).to_have_text([f"expose-ro={desk.data}/a.txt"])
        click(dialog, "Allow once")
        expect(notebook.output(0)).to_contain_text("text of a")

        # Once the cell has ended, the widget's outputs come back from the worker, less the card.
        notebook.wait_until_idle()
        expect(notebook.run(1)).to_contain_text("To allow it")
        click(notebook.cell(1).locator(".pysb-strip"), "Review 1 denial…")
        expect(dialog.locator("li code")).to_have_text([f"expose-ro={desk.data}/b.txt"])
        click(dialog, "Allow once")
        expect(notebook.output(1)).to_contain_text("text of b")
        expect(notebook.page.locator(".pysb-strip .pysb-action")).to_have_count(0)


def test_a_folder_or_all_rules_are_accepted_together_and_revoked(desk):
    cell = (
        "for name in 'ab':\n"
        "    try: print(open(f'../data/{name}.txt').read())\n"
        "    except OSError: pass"
    )
    with desk.open(cell) as notebook:
        notebook.run(0)
        click(notebook.cell(0), "Allow all 2…")
        dialog = notebook.page.locator(".jp-Dialog")
        expect(dialog.locator("li code")).to_have_text(
            [f"expose-ro={desk.data}/{name}.txt" for name in "ab"]
        )
        click(dialog, "Allow once")
        expect(notebook.output(0)).to_have_text("text of a\ntext of b")

        notebook.run(0)
        first = card(notebook, 0).first
        first.get_by_label("Then run again").uncheck()
        first.get_by_label("Whole folder").check()
        expect(first.locator(".pysb-rule")).to_have_text(f"expose-ro={desk.data}")
        click(first, "For this session")
        expect(card(notebook, 0).last).to_contain_text("Allowed by another rule")
        click(first, "Run again")
        expect(notebook.output(0)).to_have_text("text of a\ntext of b")
        wait_until(lambda: settings_file(desk).exists(), "the setting to be stored")

        click(section(notebook, "Session grants"), "Revoke")
        expect(section(notebook, "Session grants")).to_contain_text("Nothing is allowed")
        notebook.run(0)
        expect(card(notebook, 0)).to_have_count(2)

        log = section(notebook, "Decision log")
        log.get_by_label("Filter the log").fill("revoked")
        expect(log.locator("li")).to_have_text([re.compile(f"revoked.*expose-ro={desk.data}$")])


def test_learned_rules_are_shown_as_a_diff_and_saved_only_when_accepted(desk):
    with desk.open("print(open('../data/a.txt').read())") as notebook:
        proposals = section(notebook, "Proposed rules")
        click(proposals, "Start learning")
        banner = notebook.page.locator(".pysb-banner")
        expect(banner).to_contain_text("Learning")
        expect(notebook.run(0)).to_have_text("text of a")
        expect(banner).to_contain_text("1 rule proposed")
        click(banner, "Stop and review")
        expect(proposals.locator("[data-change='+']", has_text="a.txt")).to_have_count(1)
        denied(notebook, 0)
        assert not (desk.folder / "sandbox.yaml").exists()

        click(proposals, "Save to profile")
        expect(card(notebook, 0)).to_have_attribute("data-status", "allowed")
        notebook.restart_kernel()
        expect(notebook.run(0)).to_have_text("text of a")


def test_the_banner_trusts_exactly_what_it_shows(desk):
    file = desk.folder / "sandbox.yaml"
    granting = "version: 1\nprofiles:\n  notebook:\n    expose-ro: [../data/{}.txt]\n".format
    file.write_text(granting("a"))
    with desk.open("print(open('../data/b.txt').read())") as notebook:
        banner = notebook.page.locator(".pysb-banner")
        expect(banner).to_contain_text(f"expose-ro={desk.data}/a.txt")
        button(banner, "Trust").focus()
        expect(button(banner, "Trust")).to_be_enabled()
        # Changed and clicked within one turn of the page, so that the banner cannot catch up.
        notebook.page.expose_function("change", lambda: file.write_text(granting("b")))
        button(banner, "Trust").evaluate("async button => { await change(); button.click(); }")
        expect(banner.get_by_role("alert")).to_contain_text("changed")
        denied(notebook, 0)

        expect(banner).to_contain_text(f"expose-ro={desk.data}/b.txt")
        click(banner, "Trust")
        expect(banner).to_have_count(0)
        expect(notebook.run(0)).to_have_text("text of b")

        file.write_text("version: 1\nprofiles:\n  notebook: {expose-r0: []}\n")
        notebook.run(0)
        expect(banner).to_contain_text("sandbox.yaml:3")


@pytest.mark.parametrize(("count", "app"), [(10, "notebook"), (15, "lab")])
def test_risky_rules_come_first_and_no_single_click_trusts_them(desk, count, app):
    harmless = [f"data{number}" for number in range(count - 3)]
    profile = {"extends": "notebook", "expose-ro": harmless, "net": "example.org"}
    profiles = {"notebook": profile | {"expose-rw": "~/.ssh"}}
    (desk.folder / "sandbox.yaml").write_text(json.dumps({"profiles": profiles}))
    with desk.open("pass", app=app) as notebook:
        banner, dialog = (notebook.page.locator(name) for name in (".pysb-banner", ".jp-Dialog"))
        risky = [
            re.compile(r"expose-rw=.*/\.ssh.*High risk"),
            re.compile("example.org.*Medium risk"),
        ]
        expect(banner.locator("li")).to_have_text(risky)
        expect(banner.locator("li").first).to_be_in_viewport(ratio=1)
        expect(banner.get_by_role("button")).to_have_text(["Review and trust…", "Not now"])

        click(banner, "Review and trust…")
        expect(dialog.locator("li")).to_have_count(count)
        expect(dialog.locator("li").first).to_have_text(risky[0])
        expect(button(dialog, "Trust")).to_be_disabled()
        dialog.get_by_label("Grant this").check()
        click(dialog, "Trust")
        expect(banner).to_have_count(0)
        in_force = section(notebook, "Rules in force").locator("li")
        expect(in_force.first).to_have_text(risky[0])


def test_all_that_a_profile_opens_is_shown_and_each_high_risk_is_confirmed(desk):
    (desk.folder / "sandbox.yaml").write_text(
        "profiles:\n"
        "  closed: {extends: notebook, expose-ro: ['~']}\n"
        "  open: {expose-ro: [., '~']}\n"
    )
    with desk.open("pass") as notebook:
        dialog, panel = (notebook.page.locator(name) for name in (".jp-Dialog", "#pysb-panel"))
        rules = section(notebook, "Rules in force")
        click(panel, "Review and trust…")
        expect(dialog.locator("li")).to_have_text(
            [
                re.compile(r"\(written ~\) profiles closed, openHigh risk"),
                re.compile(r"dotfiles are open profile openHigh risk"),
                re.compile(r"\(written \.\) profiles closed, open, notebook$"),
            ]
        )
        for box in dialog.get_by_label("Grant this").all():
            expect(button(dialog, "Trust")).to_be_disabled()
            box.check()
        click(dialog, "Trust")
        expect(panel).not_to_contain_text("not trusted")

        rules.get_by_label("Profile to show").select_option("open")
        expect(rules.locator("li").first).to_have_text(re.compile("dotfiles are open.*High risk"))
        rules.get_by_label("Profile to show").select_option("closed")
        expect(rules).not_to_contain_text("dotfiles")


def test_the_keyboard_picks_a_profile_and_allows_and_budgets_are_shown(desk, profiles):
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

        expect(button(denied(notebook, 2), "Allow once")).to_be_enabled()
        button(card(notebook, 2), "Allow once").press("Enter")
        expect(notebook.output(2)).to_have_text("text of a")
        denied(notebook, 2)
        press(notebook, 2, "s", "a")
        button(page.locator(".jp-Dialog"), "For this session").press("Enter")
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


def test_a_saved_or_imitated_card_grants_nothing_and_disguises_nothing(desk):
    name = "<img src=x>\u202etxt.a\n\u200b"
    (desk.data / name).write_text("")
    forging = f"display({{{DENIAL!r}: {{'id': 'x'}}, 'text/plain': 'imitation'}}, raw=True)"
    cells = saved_card("0" * 24), saved_card(["odd"]), f"open({'../data/' + name!r})", forging
    with desk.open(*cells) as notebook:
        real = denied(notebook, 2)
        shown = f"expose-ro={desk.data}/<img src=x>U+202Etxt.aU+000AU+200B"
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
        expect(card(notebook, 0).locator(".pysb-rule")).to_have_text(shown)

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
        denied(notebook, 1)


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
            expect(page.locator("#pysb-panel")).to_contain_text("No sandbox")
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
        denied(notebook, 0)
        expect(section(notebook, "Rules in force")).to_be_visible()
        expect(shields(notebook).first).to_be_visible()
        notebook.evaluate("panel.sessionContext.changeKernel({name: 'python3'}).then(() => null)")
        expect(notebook.page.locator("#pysb-panel")).to_contain_text("No sandbox")
        expect(shields(notebook)).to_have_count(0)
