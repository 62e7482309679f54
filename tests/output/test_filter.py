import copy
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.output.filter import MalformedOutput, OutputFilter
from pysb_kernel.output.review import LEVELS, MAX_REPORTS
from tests.support import hostile_outputs as hostile
from tests.support.filtering import display, hazards
from tests.support.json_values import damaged

DENIAL = "application/vnd.pysb.denial+json"
IMG = "<img src='http://127.0.0.1:1/x'>"
BUNDLES = {name: json.loads(hostile.aimed(json.dumps(b), 1)) for name, b in hostile.BUNDLES.items()}

LOWEST_LEVEL = {
    "text/plain": ("a", "text"),
    "text/x-python": ("a < b", "text"),
    "application/vnd.vscode.bg.execution.0": ("", "text"),
    "application/vnd.vscode.bg.execution.12.result": ([{"name": IMG}], "text"),
    "application/mathml+xml": ('<math><mo stretchy="false">(</mo></math>', "safe"),
    "image/png": ("AAAA", "text"),
    "image/jpeg": ("AAAA", "text"),
    "text/html": ("<b>a</b>", "safe"),
    "text/markdown": ("*a*", "safe"),
    "text/latex": ("$a$", "safe"),
    "image/svg+xml": ("<svg></svg>", "safe"),
    "application/json": ({"a": IMG}, "safe"),
    "application/pdf": ("AAAA", "trusted"),
    "application/geo+json": ({}, "trusted"),
    "text/vnd.mermaid": ("graph", "trusted"),
    "TEXT/HTML": (IMG, "trusted"),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("mime", LOWEST_LEVEL)
def test_a_type_passes_from_its_level_up_and_is_otherwise_reported(mime, level):
    value, lowest = LOWEST_LEVEL[mime]
    data, withheld = display({mime: value}, level)
    if LEVELS.index(level) >= LEVELS.index(lowest):
        assert (data, withheld) == ({mime: value}, [])
    else:
        assert (data, [w[:2] for w in withheld]) == ({}, [(mime, f"outputs={lowest}")])


@pytest.mark.parametrize("bundle", BUNDLES.values(), ids=BUNDLES)
def test_a_hostile_output_is_changed_under_safe_and_untouched_under_trusted(bundle):
    data, _ = display(bundle)
    assert data != bundle
    assert hazards(data.get("text/html", "")) == []
    assert display(bundle, "trusted") == (bundle, [])


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("mime", [DENIAL, DENIAL.upper(), f" {DENIAL}; a=b"])
def test_no_level_lets_the_worker_show_a_denial(level, mime):
    data, [withheld] = display({mime: {}, "text/plain": "a"}, level)
    assert (data, withheld.rule) == ({"text/plain": "a"}, None)


@pytest.mark.parametrize("level", LEVELS)
def test_no_level_lets_the_worker_use_the_hosts_comm(level):
    outputs = OutputFilter()
    opened = outputs.message(level, "comm_open", {"comm_id": "a", "target_name": "pysb"})
    assert (opened.content, opened.withheld[0].rule) == (None, None)
    assert outputs.message(level, "comm_msg", {"comm_id": "a", "data": {}}).content is None


def bundle_in(place: str, level: str, data: dict[str, object]):
    outputs, shown = OutputFilter(), {"data": data, "metadata": {}}
    if place == "page":
        sent = {"status": "ok", "payload": [{"source": "page", "data": data, "start": 0}]}
        return outputs.reply(level, "execute_reply", sent)
    if place == "user_expressions":
        sent = {"status": "ok", "user_expressions": {"a": {"status": "ok", **shown}}}
        return outputs.reply(level, "execute_reply", sent)
    if place == "inspect_reply":
        return outputs.reply(level, place, {"status": "ok", "found": True, **shown})
    return outputs.message(level, place, shown)


PLACES = [
    *("display_data", "update_display_data", "execute_result"),
    *("inspect_reply", "page", "user_expressions"),
]
WITH_SCRIPT = {
    "text/html": "<script>run()</script>",
    "text/markdown": "*a* <b onclick=run()>b</b>",
    "application/javascript": "run()",
    "text/javascript": "run()",
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("mime", WITH_SCRIPT)
def test_script_runs_only_from_scripts_up_wherever_it_stands(place, mime):
    data = {"text/plain": "kept", mime: WITH_SCRIPT[mime]}
    safe, scripts = (bundle_in(place, level, data) for level in ("safe", "scripts"))
    assert "kept" in str(safe.content) and "run()" not in str(safe.content)
    assert [w.rule for w in safe.withheld] == ["outputs=scripts"]
    assert "run()" in str(scripts.content) and not scripts.withheld


@pytest.mark.parametrize("place", PLACES)
def test_a_bundle_is_filtered_wherever_it_stands(place):
    data = {"text/plain": "kept", "text/html": IMG, DENIAL: {}}
    safe, trusted = (bundle_in(place, level, data) for level in ("safe", "trusted"))
    assert "kept" in str(safe.content) and "127.0.0.1" not in str(safe.content)
    assert {w.rule for w in safe.withheld} == {"outputs=trusted", None}
    assert IMG in str(trusted.content) and DENIAL not in str(trusted.content)


@pytest.mark.parametrize("level", LEVELS)
def test_only_a_trusted_cell_may_write_a_cell(level):
    payload = {"source": "set_next_input", "text": "x = 1", "replace": True}
    reply = OutputFilter().reply(level, "execute_reply", {"status": "ok", "payload": [payload]})
    if level == "trusted":
        assert (reply.content["payload"], reply.shown, reply.withheld) == ([payload], [], [])
    else:
        assert reply.content["payload"] == []
        assert [shown["data"] for shown in reply.shown] == [{"text/plain": "x = 1"}]
        assert [w[:2] for w in reply.withheld] == [("set_next_input", "outputs=trusted")]


METADATA = {
    "sizes": ({"image/png": {"width": 3, "height": "50%"}, "needs_background": "light"}, None, 0),
    "the author's own": ({"tags": ["a b", 1], "image/png": {"alt": "Ada's plot: 1/2"}}, None, 0),
    "a frame with the page's rights": ({"isolated": True}, {}, 0),
    "a file to load": ({"filenames": {"image/png": "a"}}, {}, 1),
    "Vega's options": ({"embed_options": {"config": "api"}}, {}, 1),
    "a size that ends its attribute": ({"width": '1" onload="a'}, {}, 1),
}


@pytest.mark.parametrize(("sent", "kept", "reports"), METADATA.values(), ids=METADATA)
def test_metadata_keeps_only_hints(sent, kept, reports):
    content = {"data": {"image/png": "AAAA"}, "metadata": sent}
    filtered = OutputFilter().message("safe", "display_data", content)
    assert filtered.content["metadata"] == (sent if kept is None else kept)
    assert len(filtered.withheld) == reports


@pytest.mark.parametrize("mime", ["image/png", "text/plain"])
def test_a_large_image_or_text_is_not_copied(mime):
    value = "A" * 50_000_000
    assert display({mime: value})[0][mime] is value


def test_text_and_images_load_no_parser():
    code = (
        "import sys; from pysb_kernel.output.filter import OutputFilter\n"
        "OutputFilter().message('safe', 'display_data', {'data': {'image/png': 'AAAA'}})\n"
        "print({'nh3', 'tinycss2', 'markdown_it', 'hashlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_reports_are_bounded_in_number_and_length():
    _, withheld = display({"text/html": "".join(f"<img src={n}{'a' * 999}>" for n in range(99))})
    assert len(withheld) == MAX_REPORTS + 1
    assert max(len(w.target) for w in withheld) == 200
    assert withheld[-1].target == "further parts"


@pytest.mark.parametrize("level", LEVELS)
def test_deep_json_is_withheld_at_every_level(level):
    _, [withheld] = display({"application/json": json.loads("[" * 200 + "]" * 200)}, level)
    assert withheld[1:] == (None, "it is nested more than 100 deep")


MALFORMED = [
    ("status", {"execution_state": "idle"}),
    ("stream", {"name": "stdin", "text": "a"}),
    ("stream", {"name": "stdout", "text": [IMG]}),
    ("error", {"ename": 1, "evalue": "", "traceback": []}),
    ("display_data", {}),
    ("display_data", {"status": "ok"}),
    ("display_data", {"data": []}),
    ("display_data", {"data": {}, "metadata": 1}),
    ("comm_open", {"comm_id": "a"}),
    ("comm_msg", {"comm_id": 1}),
    ("clear_output", []),
]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("kind", "content"), MALFORMED)
def test_a_malformed_message_is_refused_at_every_level(level, kind, content):
    with pytest.raises(MalformedOutput):
        OutputFilter().message(level, kind, content)


@pytest.mark.parametrize(("sent", "lines"), [(None, []), ("a", ["a"]), (["a", None], ["a"])])
def test_an_exception_may_render_any_traceback(sent, lines):
    outputs, error = OutputFilter(), {"ename": "E", "evalue": "", "traceback": sent}
    assert outputs.message("safe", "error", error).content["traceback"] == lines
    assert outputs.reply("safe", "execute_reply", error).content["traceback"] == lines


def test_a_display_may_have_any_transient():
    content = {"data": {"text/plain": "a"}, "transient": "a"}
    assert OutputFilter().message("safe", "display_data", content).content["transient"] == {}


def test_an_unknown_level_filters_nothing_through():
    with pytest.raises(ValueError, match="outputs must be one of"):
        display({"text/plain": "a"}, "Trusted")


_SHOWN = {"data": {"text/html": IMG}, "metadata": {"a": {"b": [1]}}}
SEEDS = [
    *(("display_data", {"data": b}) for name, b in BUNDLES.items() if "text/html" not in b),
    ("execute_result", {**_SHOWN, "execution_count": 1, "transient": {"display_id": "a"}}),
    ("error", {"ename": "E", "evalue": "a", "traceback": ["a"]}),
    ("inspect_reply", {"status": "ok", **_SHOWN}),
    ("execute_reply", {"payload": [{"source": "page", **_SHOWN}, {"source": "ask_exit"}]}),
    ("execute_reply", {"user_expressions": {"a": {"status": "ok", **_SHOWN}}}),
]


@settings(max_examples=300)
@given(st.sampled_from(LEVELS), st.sampled_from(SEEDS), st.data())
def test_a_damaged_message_is_filtered_or_refused_and_never_edited(level, seed, data):
    outputs, kind, content = OutputFilter(), seed[0], data.draw(damaged(seed[1]))
    before = copy.deepcopy(content)
    with suppress(MalformedOutput):
        (outputs.reply if kind.endswith("_reply") else outputs.message)(level, kind, content)
    assert content == before
