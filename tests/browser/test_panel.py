"""Learning, trust and the side panel, in real JupyterLab and Notebook."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.desk import SESSION, button, choose, click, held, section

pytestmark = pytest.mark.timeout(400)


def test_a_whole_notebook_is_learned_through_a_restart_and_reviewed_rule_by_rule(desk):
    other = desk.data.with_name("other")
    other.mkdir()
    for name in "pqr":
        (other / name).write_text(name)
    unwanted = desk.data.with_name("unwanted.txt")
    unwanted.touch()
    cells = (
        "print(open('../data/a.txt').read())",
        "print(*(open(f'../other/{name}').read() for name in 'pqr'))",
        "open('../unwanted.txt').close()",
    )
    granted = f"expose-ro={desk.data}/a.txt"
    with desk.open(*cells) as notebook:
        page, file = notebook.page, desk.folder / "sandbox.yaml"
        choose(question := held(notebook, 0), granted)
        click(question, SESSION)
        proposals, banner = section(notebook, "Proposed rules"), page.locator(".pysb-banner")
        click(proposals, "Start learning")
        expect(proposals.locator("li code")).to_have_text([granted])

        notebook.write(0, "pass")  # So only the grant from before the restart can propose it.
        notebook.restart_and_run_all()
        expect(notebook.output(1)).to_have_text("p q r")
        expect(banner).to_contain_text("3 rules proposed")
        folder = proposals.locator("li", has_text=f"expose-ro={other}")
        expect(folder).to_contain_text("Medium risk")
        folder.get_by_label("Only the 3 paths that cells used").check()
        proposals.get_by_label(f"expose-ro={unwanted}").uncheck()
        expect(proposals.locator(".pysb-lines")).not_to_contain_text("unwanted")
        expect(proposals.locator(".pysb-lines")).to_contain_text("other/q")
        assert not file.exists()

        click(proposals, "Save to profile")
        expect(banner).to_have_count(0)
        expect(button(proposals, "Start learning")).to_be_visible()
        saved = section(notebook, "Rules in force").locator("li", has_text="sandbox.yaml:")
        expect(saved.locator("code")).to_have_text(
            [granted, *(f"expose-ro={other / name}" for name in "pqr")]
        )

        click(saved.filter(has_text="other/q"), "Remove")
        expect(saved).to_have_count(3)
        assert "other/q" not in file.read_text()
        expect(page.locator("#pysb-panel")).not_to_contain_text("not trusted")
        expect(question := held(notebook, 1)).to_contain_text("other/q")
        click(question, "Refuse")

        click(page.locator("#pysb-panel"), "Stop trusting")
        expect(banner).to_contain_text("is not trusted")
        expect(saved).to_have_count(0)


def test_the_panel_and_the_banner_follow_an_edit_of_the_file(desk):
    many = [f"../data/{'long-name-' * 8}{number}" for number in range(9)]
    profile = {"extends": "notebook", "expose-ro": many}
    (desk.folder / "sandbox.yaml").write_text(json.dumps({"profiles": {"notebook": profile}}))
    with desk.open("pass") as notebook:
        page, path = notebook.page, f"{desk.name}/work/sandbox.yaml"
        banner, panel = page.locator(".pysb-banner"), page.locator("#pysb-panel")
        log = section(notebook, "Decision log")
        notebook.command("docmanager:open", path=path, options={"mode": "split-bottom"})
        expect(panel).to_contain_text("n.ipynb (not the current tab)")
        expect(notebook.cell(0)).to_be_in_viewport(ratio=1)
        expect(button(banner, "Review and trust…")).to_be_in_viewport(ratio=1)
        click(banner, "Review and trust…")
        click(page.locator(".jp-Dialog"), "Trust")
        expect(banner).to_have_count(0)

        log.get_by_label("Filter the log").fill("trusted")
        expect(log.locator("li")).to_contain_text([str(desk.folder / "sandbox.yaml")])
        page.clock.set_fixed_time("2099-01-01")
        log.get_by_label("Filter the log").fill("trusted yaml")
        expect(log.locator("li")).to_contain_text([re.compile(r"\d, 20\d\d")])

        def save(**content):
            # The editor becomes the current tab only some time after the command has ended.
            opened = f"app.commands.execute('docmanager:open', {json.dumps({'path': path})})"
            write = f"context.model.fromString({json.dumps(json.dumps(content, indent=1))})"
            notebook.evaluate(f"{opened}.then(({{context}}) => ({write}, context.save()))")

        wider = {"notebook": profile | {"expose-ro": [*many, "../data/a.txt"]}}
        save(profiles=wider)
        expect(banner).to_contain_text("has changed since you trusted it")
        expect(banner.locator("li")).to_have_text([re.compile(r"^Added expose-ro=.*/a\.txt")])
        click(banner, "Trust")
        expect(banner).to_have_count(0)

        save(profiles={"notebook": {"expose-r0": []}})
        expect(panel).to_contain_text(re.compile(r"n\.ipynb.*sandbox\.yaml:4.*expose-r0"))
        expect(panel).not_to_contain_text("not allowed to learn")

        running = page.locator(".jp-NotebookPanel .pysb-status").inner_text()
        save(profiles=wider, provider=(other := "bwrap" if running == "landlock" else "landlock"))
        click(banner, "Review and trust…")
        click(page.locator(".jp-Dialog"), "Trust")
        expect(panel).to_contain_text(f"asks for the provider {other}")
        click(banner, "Restart kernel…")
        page.locator(".jp-Dialog .jp-mod-accept").click()
        expect(page.locator(".jp-NotebookPanel .pysb-status")).to_have_text(other)
        expect(banner).to_have_count(0)


def test_the_banner_trusts_exactly_what_it_shows(desk):
    file = desk.folder / "sandbox.yaml"
    granting = (
        "profiles:\n  notebook:\n    on-denial: ask\n    expose-ro: [../data/{}.txt]\n".format
    )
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
        click(held(notebook, 0), "Refuse")
        notebook.wait_until_idle()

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
