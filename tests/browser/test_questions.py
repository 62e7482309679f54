"""A refused call waits for an answer, which is easy to find and safe to give."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.desk import SESSION, button, card, click, denied, held, prompt, section

pytestmark = pytest.mark.timeout(400)

WAITING = re.compile("Waiting for you")


def signs_of_waiting(page):
    places = ".lm-TabBar-tab.pysb-mod-waiting", "#jp-main-statusbar .pysb-waiting"
    return [*map(page.locator, places), page.locator(".Toastify__toast", has_text="is waiting")]


def expect_waiting(page, count):
    for sign in signs_of_waiting(page):
        expect(sign).to_have_count(count)
    (expect(page).to_have_title if count else expect(page).not_to_have_title)(WAITING)


def test_run_all_pauses_once_and_goes_on_also_after_a_restart_and_a_reload(desk):
    (desk.folder / "notes.txt").touch()
    first = "runs = [0]\nprint(open('../data/a.txt').read(), open('../data/b.txt').read())"
    rest = [f"runs.append({number}); print(runs)" for number in (1, 2)]
    with desk.open(first, *rest) as notebook:
        page = notebook.page
        notebook.restart_and_run_all()
        expect(card(notebook, 0)).to_contain_text(WAITING)
        expect_waiting(page, 1)
        notebook.command("docmanager:open", path=f"{desk.name}/work/notes.txt")
        expect_waiting(page, 1)
        page.locator("#jp-main-statusbar .pysb-waiting").click()
        first_button = card(notebook, 0).get_by_role("button").first
        expect(first_button).to_have_text(SESSION)
        first_button.click()
        expect(notebook.output(2)).to_have_text("[0, 1, 2]")
        expect(notebook.output(0)).to_contain_text("text of a text of b")
        expect_waiting(page, 0)

        notebook.evaluate("panel.context.save()")
        notebook.restart_and_run_all()
        expect(card(notebook, 0)).to_contain_text(WAITING)
        page.reload()  # What is saved has the outputs of the run before.
        expect_waiting(page, 1)
        expect(notebook.output(0)).not_to_contain_text("text of a")
        notebook.evaluate("panel.model.cells.get(2).clearExecution()")
        click(card(notebook, 0), "Allow once")
        expect(card(notebook, 0)).to_contain_text("has finished")
        expect(notebook.output(0)).to_contain_text("text of a text of b")
        expect(notebook.output(2)).to_have_text("[0, 1, 2]")
        for index in range(3):
            expect(prompt(notebook, index)).to_have_text(f"[{index + 1}]:")
        expect_waiting(page, 0)


def test_calls_share_a_card_a_refusal_lasts_and_the_keys_go_back_to_the_cells(desk):
    both = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "jobs = [lambda: open('../data/a.txt').read(), lambda: open('out.txt', 'w').write('ok')]\n"
        "print(*ThreadPoolExecutor().map(lambda job: job(), jobs))"
    )
    (desk.data.with_name("more.txt")).touch()
    with desk.open(both, "open('../more.txt')", "print('next')") as notebook:
        page = notebook.page
        question = held(notebook, 0)
        expect(question.locator(".pysb-card-part")).to_have_count(2)
        expect(card(notebook, 0)).to_have_count(1)
        expect(page.locator("#jp-main-statusbar .pysb-waiting")).to_have_text("1 question waiting")
        expect(section(notebook, "Waiting for you").locator(".pysb-card")).to_have_count(1)
        button(question, "Allow once").dblclick()
        expect(notebook.output(0)).to_contain_text("text of a 2")
        expect(prompt(notebook, 0)).to_have_text("[1]:")
        expect(card(notebook, 0).get_by_role("alert")).to_have_count(0)

        click(held(notebook, 1), "Refuse")
        expect(prompt(notebook, 1)).to_have_text("[2]:")
        expect(notebook.cell(1)).to_be_focused()
        page.keyboard.press("Shift+Enter")
        expect(prompt(notebook, 1)).to_have_text("[3]:")
        expect(card(notebook, 1)).to_contain_text("You refused")


def test_accepting_after_a_failure_runs_only_what_the_person_ran(desk, failing):
    reading = "print(open('../data/a.txt').read())"
    rest = [f"print({number})" for number in range(1, 8)]
    with desk.open(reading, *rest) as notebook:
        page = notebook.page

        def run_all():
            # A kernel drops only the cells that have reached it when one fails.
            (gate := desk.folder / "gate").touch()
            waiting = "import os, time\nwhile os.path.exists('gate'): time.sleep(0.01)"
            request = json.dumps({"code": waiting, "silent": True, "store_history": False})
            notebook.evaluate(f"void panel.sessionContext.session.kernel.requestExecute({request})")
            notebook.evaluate("void app.commands.execute('notebook:run-all-cells')")
            expect(prompt(notebook, 7)).to_have_text("[*]:")
            notebook.evaluate("app.serviceManager.kernels.refreshRunning()")
            gate.unlink()
            expect(card(notebook, 0)).to_contain_text("Then run again, with the next 7 cells")

        run_all()
        button(card(notebook, 0), "Allow once").dblclick()
        expect(notebook.output(7)).to_have_text("7")
        expect(notebook.output(0)).to_have_text("text of a")
        expect(prompt(notebook, 7)).to_have_text("[9]:")

        run_all()
        notebook.write(3, "print('edited')")
        click(card(notebook, 0), "Allow once")
        expect(prompt(notebook, 2)).to_have_text("[13]:")
        expect(notebook.run(7)).to_have_text("7")
        expect(prompt(notebook, 7)).to_have_text("[14]:")  # So nothing ran in between.

        def edit():
            notebook.write(0, "print('edited')")
            return 0

        def copy():
            notebook.command("notebook:duplicate-below")
            return 1

        for count, (change, name) in enumerate(((edit, "b"), (copy, "c")), 8):
            notebook.write(0, f"open('../data/{name}.txt')")
            denied(notebook, 0)
            changed = card(notebook, change())
            expect(changed.get_by_label("Then run again")).to_have_count(0)
            changed.get_by_role("radio").last.check()
            click(changed, SESSION)
            expect(changed).to_contain_text("Allowed for this session")
            notebook.run(5)
            expect(prompt(notebook, 5)).to_have_text(f"[{2 * count}]:")

        notebook.write(
            0, "print('\\n' * 60)\ndef a(n): return a(n - 1) if n else open('../data/a.txt')\na(2)"
        )
        prompt(notebook, 0).click()
        page.keyboard.press("Shift+Enter")
        expect(card(notebook, 0)).to_be_in_viewport(ratio=1)


def test_the_first_button_stops_an_endless_loop_and_a_console_asks_too(desk, profiles):
    with desk.open("%%sandbox metered\nwhile True: pass") as notebook:
        question = held(notebook, 0)
        expect(question.get_by_role("button").first).to_contain_text("Stop")
        question.get_by_role("button").first.click()
        expect(prompt(notebook, 0)).to_have_text("[1]:")
        expect(card(notebook, 0).get_by_label("Then run again")).to_have_count(0)
        expect(card(notebook, 0).locator(".pysb-primary")).to_have_count(0)

        # Another client restarts the kernel, and this page is still asked.
        model = "panel.sessionContext.session.kernel.model"
        other = f"app.serviceManager.kernels.connectTo({{model: {model}, handleComms: false}})"
        notebook.evaluate(f"{other}.restart()")
        expect(card(notebook, 0)).to_have_attribute("data-status", "inert")
        click(held(notebook, 0), "Stop the cell")

        # A console asks as a notebook does, from its very first cell.
        page, place = (
            notebook.page,
            {"basePath": f"{desk.name}/work", "kernelPreference": {"name": "pysb"}},
        )
        code = json.dumps("print(open('../data/a.txt').read())")
        notebook.evaluate(
            f"app.commands.execute('console:create', {json.dumps(place)})"
            f".then(made => made.sessionContext.ready.then(() => void made.console.inject({code})))"
        )
        console = page.locator(".jp-ConsolePanel")
        expect(console.locator(".pysb-card")).to_be_in_viewport()
        expect_waiting(page, 1)
        click(console, SESSION)
        expect(console).to_contain_text("text of a")
        notebook.evaluate("panel.sessionContext.shutdown()")
