"""Real ipywidgets, with the filter where the kernel's comm would be."""

import inspect
import json
from contextlib import suppress

import comm
import ipywidgets as w
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pysb_kernel.output import widgets
from pysb_kernel.output.filter import MalformedOutput, OutputFilter
from pysb_kernel.output.review import LEVELS
from tests.support.json_values import damaged

IMG = "<img src='//evil'>"
DENIAL = "application/vnd.pysb.denial+json"
VIEW = "application/vnd.jupyter.widget-view+json"


class Page:
    def __init__(self):
        self.filter, self.level = OutputFilter(), "safe"
        self.sent, self.received, self.withheld = [], [], []

    def send(self, kind, content, buffers=()):
        content = json.loads(json.dumps(content))
        self.sent.append((kind, content, [bytes(b) for b in buffers]))
        filtered = self.filter.message(self.level, kind, content, buffers)
        self.withheld += filtered.withheld
        if filtered.content is not None:
            self.received.append((kind, filtered.content, [bytes(b) for b in filtered.buffers]))
        return filtered.content

    def state(self, widget):
        contents = [c for _, c, _ in self.received if c.get("comm_id") == widget.model_id]
        return {k: v for content in contents for k, v in content["data"]["state"].items()}

    def reload(self):
        """Ask for every widget's state, as a page does when it loads."""
        control = comm.create_comm(primary=False)
        w.Widget.handle_control_comm_opened(control, {"metadata": {"version": "1.0.0"}})
        control.handle_msg({"content": {"data": {"method": "request_states"}}})
        return self.received[-1]


@pytest.fixture
def page(monkeypatch):
    page = Page()

    class Comm(comm.base_comm.BaseComm):
        def publish_msg(self, msg_type, data=None, metadata=None, buffers=None, **keys):
            page.send(
                msg_type, {"comm_id": self.comm_id, "data": data or {}, **keys}, buffers or ()
            )

    monkeypatch.setattr(comm, "create_comm", Comm)
    yield page
    w.Widget.close_all()


def every_core_widget():
    abstract = {"CoreWidget", "DOMWidget", "Style", "ValueWidget", "Widget", "interactive"}
    for name, kind in vars(w).items():
        if name == "GridspecLayout":
            kind(2, 2)
        elif inspect.isclass(kind) and issubclass(kind, w.Widget) and name not in abstract:
            kind(**({"options": ["<a>", "b"]} if "Select" in name else {}))


def linked():
    w.jslink((w.Play(), "value"), (w.IntSlider(), "value"))
    w.jslink((w.Dropdown(options="ab"), "index"), (w.Stack([w.Label()]), "selected_index"))
    w.jslink((w.Text(), "value"), (w.Textarea(), "value"))
    w.jsdlink((w.ColorPicker(), "value"), (w.Button().style, "button_color"))


ORDINARY = {
    "every core widget": every_core_widget,
    "links": linked,
    "text that looks like markup": lambda: w.Text(IMG, description="<lambda> & co", tooltip=IMG),
    "a progress label": lambda: w.HTML(" 1/2 [00:01&lt;00:01,\u20071it/s]"),
    "a layout": lambda: w.Box(layout={"width": "calc(100% - 1px)", "grid_template_areas": '"a b"'}),
    "an image": lambda: w.Image(value=b"\x89PNG"),
    "a formula in a label": lambda: w.IntSlider(description=r"$\alpha = 1$ & <1"),
    "a coloured formula": lambda: w.Text(description=r'<span style="color: red">$\pi$</span>'),
    "icons": lambda: w.ToggleButtons(options="ab", icons=["check", "gear fa-spin"]),
    "interact": lambda: w.interactive(lambda a: None, a=1),
    "an SVG": lambda: w.Image(value=b"<svg><path d='M0 0'/></svg>", format="svg+xml"),
    "appended text": lambda: w.Output().append_stdout(IMG),
    "focus": lambda: w.Text().focus(),
    "closing": lambda: w.Button().close(),
}


@pytest.mark.parametrize("act", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_widgets_pass_unchanged(page, act):
    act()
    assert page.withheld == []
    assert page.received == page.sent


def update(widget, **state):
    widget.comm.send({"method": "update", "state": state})


def html_output(markup):
    return {"output_type": "display_data", "data": {"text/html": markup}, "metadata": {}}


HOSTILE = {
    "html": lambda: w.HTML(IMG),
    "html as a list": lambda: update(w.HTML(), value=[IMG]),
    "an echo": lambda: w.HTML().comm.send({"method": "echo_update", "state": {"value": IMG}}),
    "a description": lambda: w.Checkbox(description=IMG),
    "TeX in a label": lambda: w.Label(r"$\style{cursor: url(//evil)}{a}$"),
    "TeX in an option": lambda: w.RadioButtons(options=[r"$\style{cursor: url(//evil)}{a}$"]),
    "outputs": lambda: w.Output(outputs=[html_output(IMG)]),
    "an address": lambda: w.Video.from_url("//evil"),
    "a playlist": lambda: w.Video(value=b"#EXTM3U\n//evil"),
    "an SVG": lambda: w.Image(value=b"<svg onload='evil'/>", format="svg+xml"),
    "a format that is a document": lambda: w.Image(format="png,evil/html"),
    "a style": lambda: w.Text(style={"background": "url(//evil)"}),
    "a layout": lambda: w.Layout(border_top="url(//evil)"),
    "a class of the page": lambda: w.Box().add_class("evil-notifier"),
    "a class after an icon": lambda: w.ToggleButtons(options="a", icons=["a jp-evil"]),
    "TeX that the page joins": lambda: update(w.Label(), value=["$", r"\style{evil}{a}", "$"]),
    "markup that an error would quote": lambda: update(w.IntSlider(), readout_format=IMG),
    "another view": lambda: w.Text(IMG, _view_name="HTMLView"),
    "another view later": lambda: update(w.Text(), _view_name="HTMLView", value=IMG),
    "another module": lambda: update(w.Text(), _view_module="evil"),
    "the old protocol": lambda: w.Text(IMG, _model_module_version="1.5.0"),
    "a prototype": lambda: update(w.Text(), __proto__={"a": "evil"}),
    "bytes in the wrong place": lambda: w.HTML().comm.send(
        {"method": "update", "state": {}, "buffer_paths": [["value"]]}, buffers=[IMG.encode()]
    ),
    "a custom message": lambda: w.Button().send("evil"),
    "a custom target": lambda: comm.create_comm(target_name="evil"),
}


@pytest.mark.parametrize("level", ["safe", "trusted"])
@pytest.mark.parametrize("act", HOSTILE.values(), ids=HOSTILE)
def test_hostile_state_passes_only_when_trusted(page, act, level):
    page.level = level
    act()
    rules = {withheld.rule for withheld in page.withheld}
    expected = (True, set()) if level == "trusted" else (False, {"outputs=trusted"})
    assert ("evil" in str(page.received), rules) == expected


@pytest.mark.parametrize(
    "ends",
    [
        lambda: [(w.Text(), "value"), (w.HTML(), "value")],
        lambda: [(w.Text(), "value"), (w.Button(), "description")],
        lambda: [(w.Text(), "value"), (w.Image(), "format")],
        lambda: [(w.Text(), "value"), (w.Text().style, "background")],
        lambda: [(w.Text(), "value"), (w.Text(), "_view_name")],
        lambda: [(w.IntText(), "tooltip"), (w.Label(), "value")],
    ],
)
def test_a_link_cannot_carry_text_round_the_filter(page, ends):
    assert page.state(w.jsdlink(*ends())) == {}
    assert [withheld.target for withheld in page.withheld] == ["DirectionalLink"]


def test_a_link_cannot_keep_one_end_and_change_the_other(page):
    link = w.jsdlink((w.Text(), "value"), (w.Text(), "value"))
    number, label = w.IntText(model_id="<a"), w.Label()
    ends = [[f"IPY_MODEL_{widget.model_id}", "value"] for widget in (number, label)]
    update(link, source=ends[0], target=ends[1])
    assert label.model_id not in str(page.state(link))


@pytest.mark.parametrize(
    ("description", "sent"),
    [
        ('<b title="$">" onclick="a $</b><i title="b">', '<b>" onclick="a $</b><i></i>'),
        ('$" onclick="a $<a title="&#64;@0@&#64;">', '$" onclick="a $<a></a>'),
        (r"$\sty<option>a</option>le{b}{c}$", r"$\styale{b}{c}$"),
    ],
)
def test_a_description_is_safe_however_the_page_splices_its_tex(page, description, sent):
    assert page.state(w.Checkbox(description=description))["description"] == sent


def test_an_images_format_travels_with_its_bytes(page):
    image = w.Image(value=b"<svg onload='a'/>")
    image.format = "svg+xml"
    assert page.state(image)["format"] == "png"
    image.value = b"<svg/>"
    image.format = "gif"
    image.value = b"GIF8"
    formats = [content["data"]["state"]["format"] for _, content, sent in page.received if sent]
    assert (formats, page.withheld) == (["png", "svg+xml", "gif"], [])


def test_a_safe_cell_cannot_steer_what_a_trusted_cell_opened(page):
    page.level = "trusted"
    image, text = w.Image.from_url("//a"), w.Text(_view_name="HTMLView")
    page.level = "safe"
    image.value, text.value = b"//evil", IMG
    assert "evil" not in str(page.received) and len(page.withheld) == 2


def test_an_id_keeps_its_model(page):
    first, second = w.HTML(), w.Text(IMG)
    opening = {"target_name": "jupyter.widget", "data": {"state": second.get_state()}}
    assert page.send("comm_open", {**opening, "comm_id": first.model_id}) is None


def test_a_withheld_widget_leaves_its_box_and_its_text(page):
    custom, label = w.Text(_model_module="anywidget"), w.Label()
    assert page.state(w.HBox([custom, label]))["children"] == [f"IPY_MODEL_{label.model_id}"]
    shown = page.send("display_data", {"data": custom._repr_mimebundle_()})
    assert list(shown["data"]) == ["text/plain"]
    assert VIEW in page.send("display_data", {"data": label._repr_mimebundle_()})["data"]


def test_text_withholds_all_widgets_with_one_report(page):
    page.level = "text"
    w.HBox([w.IntSlider()])
    assert page.received == []
    assert {withheld[:2] for withheld in page.withheld} == {("widgets", "outputs=safe")}


@pytest.mark.parametrize("level", ["scripts", "trusted"])
def test_outputs_that_the_page_echoes_pass_again_but_for_denials(page, level):
    page.level = level
    sealed = page.send("display_data", html_output("<script>a</script>"))["data"]["text/html"]
    denial = {"output_type": "display_data", "data": {DENIAL: {}, "text/plain": "a"}}
    first, second = page.state(w.Output(outputs=[html_output(sealed), denial]))["outputs"]
    assert (first, second["data"], page.withheld) == (html_output(sealed), {"text/plain": "a"}, [])


@pytest.mark.parametrize("markup", ["<script>a()</script>", "b<p onclick=a()>"])
def test_no_widget_runs_script_under_safe(page, markup):
    states = [page.state(w.HTML(markup)), page.state(w.Output(outputs=[html_output(markup)]))]
    assert "a()" not in str(states)
    assert {withheld.rule for withheld in page.withheld} == {"outputs=scripts"}


def test_a_frame_made_under_scripts_does_not_pass_again_under_safe(page):
    page.level = "scripts"
    sealed = page.send("display_data", html_output("<script>a()</script>"))["data"]["text/html"]
    page.level = "safe"
    assert "a()" not in str(page.state(w.Output(outputs=[html_output(sealed)])))
    assert "a()" not in str(page.send("display_data", html_output(sealed)))


def test_a_reloaded_page_gets_the_same_filtered_state(page):
    w.Image.from_url("//evil")
    markup, image = w.HTML(f"a{IMG}"), w.Image(value=b"GIF8")
    _, content, buffers = page.reload()
    assert "evil" not in str(content)
    assert content["data"]["states"][markup.model_id]["state"]["value"] == "a<img>"
    assert content["data"]["buffer_paths"] == [[image.model_id, "state", "value"]]
    assert buffers == [b"GIF8"]


def test_damaged_comms_are_filtered_or_refused(page):
    w.jslink((w.IntText(), "value"), (w.IntText(), "value"))
    w.HBox([w.HTML(IMG), w.Image(value=b"a"), w.Output(outputs=[html_output(IMG)])])
    page.reload()
    sent = page.sent.copy()

    @settings(max_examples=200, suppress_health_check=[HealthCheck.too_slow])
    @given(st.sampled_from(LEVELS), st.integers(0, len(sent) - 1), st.data())
    def check(level, index, data):
        kind, content, buffers = sent[index]
        outputs = OutputFilter()
        for earlier in sent[:index]:
            outputs.message("safe", *earlier)
        with suppress(MalformedOutput):
            filtered = outputs.message(level, kind, data.draw(damaged(content)), buffers)
            assert level != "text" or "state'" not in str(filtered.content)

    check()


def test_withheld_comms_neither_pile_up_nor_keep_widgets_from_opening(page, monkeypatch):
    monkeypatch.setattr(widgets, "MAX_COMMS", 5)
    monkeypatch.setattr(widgets, "MAX_WITHHELD", 3)
    for number in range(10):
        assert page.send("comm_open", {"comm_id": f"{number}", "target_name": "custom"}) is None
    assert page.state(w.IntSlider(7))["value"] == 7
    assert len(page.filter._comms._withheld) == 3
    for number in (0, 9):
        assert page.send("comm_msg", {"comm_id": f"{number}", "data": {}}) is None


@pytest.fixture
def canvas(page):
    from ipympl.backend_nbagg import Canvas, FigureManager
    from matplotlib.figure import Figure

    return FigureManager(Canvas(Figure(figsize=(1, 1))), 1).canvas


def test_an_ipympl_figure_is_drawn(page, canvas):
    page.send("display_data", {"data": canvas._repr_mimebundle_()})
    for kind in ("refresh", "send_image_mode", "initialized", "draw"):
        canvas._handle_message(None, {"type": kind}, [])
    canvas.toolbar.set_message("(x, y) = (1, <2)")
    assert page.withheld == [] and page.received[-2][2][0].startswith(b"\x89PNG")
    assert len(page.received) == len(page.sent)


HOSTILE_FIGURES = {
    "a cursor": lambda canvas: update(canvas, _cursor="url(//evil), auto"),
    "an icon": lambda canvas: update(canvas.toolbar, toolitems=[["a", "b", "c jp-evil", "d"]]),
    "TeX in a label": lambda canvas: update(canvas, _message=r"$\style{evil}{a}$"),
    "another view": lambda canvas: update(canvas, _view_module="evil"),
    "another message": lambda canvas: canvas.send({"data": '{"type": "evil"}'}),
    "a download": lambda canvas: canvas.send({"data": '{"type": "save"}'}, [b"evil"]),
}


@pytest.mark.parametrize("act", HOSTILE_FIGURES.values(), ids=HOSTILE_FIGURES)
def test_an_ipympl_figure_can_do_no_more_than_draw(page, canvas, act):
    act(canvas)
    assert "evil" not in str(page.received) and len(page.withheld) == 1


def test_an_ipympl_figures_picture_is_never_an_address(page, canvas):
    update(canvas, _data_url="//a")
    assert page.received[-1][1]["data"]["state"] == {"_data_url": "data:image/png;base64,//a"}


def test_an_ipympl_figure_downloads_once_for_each_press_of_its_button(page, canvas):
    pressed = {"method": "custom", "content": {"type": "toolbar_button", "name": "save_figure"}}
    page.filter.note_from_page({"comm_id": canvas.toolbar.model_id, "data": pressed})
    canvas.send({"data": '{"type": "save", "format": "exe"}'}, [b"a"])
    canvas.download()
    canvas.download()
    assert (
        sum("save" in str(content["data"].get("content")) for _, content, _ in page.received) == 1
    )
