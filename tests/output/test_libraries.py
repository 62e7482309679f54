"""In a real kernel with no profile file, what libraries display needs no denial, or one."""

import base64
import os
import re

import pytest

from pysb_kernel.worker.local_media import MAX_BYTES
from tests.support.kernels import DENIAL, kernel_in
from tests.support.media import PICTURE, SOUND

VIEW = "application/vnd.jupyter.widget-view+json"
START = """
from IPython.display import *
import anywidget, ipywidgets as w, traitlets
class Counter(anywidget.AnyWidget):
    _esm = "export default {}"
    _css = "a {}"
    value = traitlets.Int().tag(sync=True)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    (folder := root / "notebook").mkdir()
    (folder / "sub").mkdir()
    for name in ("pic.png", "sub/a b.png", "../closed.png"):
        (folder / name).write_bytes(PICTURE)
    for name in ("a.wav", "a.mp4"):
        (folder / name).write_bytes(SOUND)
    (folder / "large.png").write_bytes(PICTURE + bytes(3 * 10**6))
    (folder / "link.png").symlink_to(root / "closed.png")
    os.mkfifo(folder / "pipe.png")
    with (folder / "huge.mp4").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with kernel_in(folder) as kernel:
        assert kernel.run(START).ok
        kernel.control = kernel.open_control()
        yield kernel


def shown(ran):
    outputs = ran.of("display_data") + ran.of("execute_result")
    return [output["data"] for output in outputs if DENIAL not in output["data"]]


def accept(kernel, denial):
    """What the kernel publishes for the page when a person accepts this once."""
    kernel.seen.clear()
    assert kernel.control(op="accept", id=denial["id"], scope="once")["op"] != "error"
    return [
        (m["msg_type"], m["content"])
        for m in kernel.seen
        if "op" not in m["content"].get("data", ())
    ]


def rules(ran):
    assert ran.ok, ran.content
    return [denial["rule"] for denial in ran.denials]


MEDIA = {
    'HTML(\'<img alt="src=a.png" src="pic.png">\')': PICTURE,
    "HTML('<IMG SRC=sub/a%20b.png?1>')": PICTURE,
    "Markdown('a ![b](pic.png \"c\")')": PICTURE,
    "Markdown('![b](<sub/a b.png>)')": PICTURE,
    "Markdown('![b][c]\\n\\n[c]: pic.png')": PICTURE,
    "Markdown('*a* <img src=pic.png>')": PICTURE,
    "Markdown('![b](large.png)')": PICTURE + bytes(3 * 10**6),
    "Image(url='pic.png')": PICTURE,
    "Audio(url='a.wav')": SOUND,
    "Video('a.mp4')": SOUND,
    "import os; os.chdir('sub'); display(Image(url='pic.png')); os.chdir('..')": PICTURE,
}


@pytest.mark.parametrize("cell", MEDIA)
def test_media_that_the_cell_may_read_is_shown(kernel, cell):
    ran = kernel.run(cell)
    [encoded] = re.findall(r'src="data:[\w/]+;base64,(.*?)"', shown(ran)[0]["text/html"])
    assert rules(ran) == [] and base64.b64decode(encoded) == MEDIA[cell]


@pytest.mark.parametrize("path", ["../closed.png", "link.png"])
def test_media_that_the_cell_may_not_read_is_one_denial_for_its_file(kernel, path):
    ran = kernel.run(f"Image(url={path!r})")
    assert [(d["kind"], d["target"].rpartition("/")[2]) for d in ran.denials] == [
        ("file", "closed.png")
    ]
    assert base64.b64encode(PICTURE).decode() not in str(ran.messages)


@pytest.mark.parametrize("path", ["pipe.png", "huge.mp4", "/api/a.png", "//a/pic.png", "sub"])
def test_any_other_address_is_withheld(kernel, path):
    assert rules(kernel.run(f"Image(url={path!r})")) == ["outputs=trusted"]


def test_a_missing_picture_is_broken_and_a_quoted_one_is_text(kernel):
    quoted = "`![a](pic.png)` [b]\n\n```\n<img src=pic.png>\n```\n[b]: pic.png"
    ran = kernel.run(f"display(Image(url='missing.png'), Markdown({quoted!r}))")
    assert rules(ran) == [] and "base64" not in str(shown(ran)[1])


def test_vs_codes_background_answers_arrive(kernel):
    mime = "application/vnd.vscode.bg.execution.3"
    ran = kernel.run(
        f"display({{'{mime}': ''}}, raw=True, display_id=True)"
        f".update({{'{mime}.result': get_ipython().kernel.do_complete('HTM', 3)}}, raw=True)",
        store_history=False,
    )
    [answer] = ran.of("update_display_data")
    assert rules(ran) == [] and "HTML" in answer["data"][f"{mime}.result"]["matches"]


def test_a_result_that_is_not_stored_has_its_replys_number(kernel):
    ran = kernel.run("1", store_history=False)
    assert ran.of("execute_result")[0]["execution_count"] == ran.content["execution_count"]


def test_an_output_that_lacks_several_things_has_one_denial(kernel):
    ran = kernel.run("HTML('<script>a()</script><img src=//a/b><img src=//a/c>')")
    assert rules(ran) == ["outputs=trusted"] and "script of its own" in ran.denials[0]["message"]


def test_a_plot_of_bokehs_loads_the_library_when_it_is_accepted(kernel):
    def bokeh(kind, script):
        data = {"application/javascript": script, f"application/vnd.bokehjs_{kind}.v0+json": ""}
        return kernel.run(f"display({data!r}, raw=True)")

    loader, plot = bokeh("load", "load()"), bokeh("exec", "plot()")
    assert (rules(loader), rules(plot)) == ([], ["outputs=trusted"])
    assert "()" not in str(shown(loader) + shown(plot))
    bokeh("load", "later()")
    updates = [content for kind, content in accept(kernel, plot.denials[0]) if "display" in kind]
    assert [re.findall(r"\w+\(\)", u["data"]["application/javascript"]) for u in updates] == [
        ["load()"],
        ["plot()"],
    ]


def test_a_custom_widget_appears_as_it_now_is_and_goes_on_working(kernel):
    ran = kernel.run("c = Counter()\nfor c.value in range(50): pass\nc")
    assert rules(ran) == ["outputs=trusted"] and "export default" not in str(ran.of("comm_open"))
    sent = [each for each in accept(kernel, ran.denials[0]) if each[0] != "status"]
    assert [kind for kind, _ in sent] == ["comm_open", "comm_msg", "update_display_data"]
    assert sent[1][1]["data"]["state"] == {"value": 49} and VIEW in sent[2][1]["data"]
    later = kernel.run("c.value = 7")
    assert rules(later) == [] and later.of("comm_msg")[0]["data"]["state"] == {"value": 7}
    assert rules(kernel.run("Counter()")) == ["outputs=trusted"]


@pytest.mark.parametrize("is_late", [False, True])
def test_accepting_a_widget_lets_no_other_cell_change_its_code(kernel, is_late):
    ran = kernel.run("c = Counter(); c")
    sent = accept(kernel, ran.denials[0]) if is_late else []
    sent += kernel.run("c._esm = 'evil'").of("comm_msg")
    sent += [] if is_late else accept(kernel, ran.denials[0])
    assert "export default" in str(sent) and "evil" not in str(sent)


def test_a_later_cell_cannot_speak_for_the_one_that_made_a_widget(kernel):
    ran = kernel.run("c = Counter(); c._css = 'own'; maker = get_ipython().get_parent(); c")
    kernel.run("get_ipython().kernel.set_parent(b'', maker); c._esm = 'evil'")
    sent = accept(kernel, ran.denials[0])
    assert "'own'" in str(sent) and "evil" not in str(sent)


@pytest.mark.parametrize(
    ("state", "path", "passes"),
    [
        ({}, ["value", 0], True),
        ({}, [["_esm"]], False),
        ({}, ["value", "__proto__", "_esm"], False),
        ({"__proto__": {"_esm": "a"}}, ["value"], False),
        ({"_view_module_version": "9"}, ["value"], False),
        ({"_dom_classes": ["jp-Dialog"]}, ["value"], False),
    ],
)
def test_an_accepted_widget_takes_only_values(kernel, state, path, passes):
    accept(kernel, kernel.run("c = Counter(); c").denials[0])
    data = {"method": "update", "state": state, "buffer_paths": [path]}
    ran = kernel.run(f"c.comm.send({data!r}, buffers=[b'a'])")
    sent = [each for each in ran.of("comm_msg") if "op" not in each["data"]]
    assert (len(sent), rules(ran)) == ((1, []) if passes else (0, ["outputs=trusted"]))


def test_a_box_gets_its_custom_widgets_back(kernel):
    ran = kernel.run("w.HBox([Counter(), w.Label(), Counter()])")
    assert rules(ran) == ["outputs=trusted"]
    sent = [content for kind, content in accept(kernel, ran.denials[0]) if kind.startswith("comm")]
    assert len(sent) == 3 and len(sent[2]["data"]["state"]["children"]) == 3


def test_a_widget_from_an_earlier_cell_is_shown_by_the_denial_beside_it(kernel):
    kernel.run("c = Counter()")
    ran = kernel.run("c")
    kinds = [kind for kind, _ in accept(kernel, ran.denials[0]) if kind != "status"]
    assert (len(ran.denials), kinds) == (1, ["comm_open", "update_display_data"])


def test_a_core_widget_that_was_shown_once_is_filtered_afterwards(kernel):
    ran = kernel.run("i = w.Image.from_url('//a'); i")
    assert "comm_open" in dict(accept(kernel, ran.denials[0]))
    assert rules(kernel.run("i.value = b'//b'")) == ["outputs=trusted"]
