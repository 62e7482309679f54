"""Charts as the real Vega-Lite compiles them and Vega draws them, in node."""

import copy
import json
import random
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from pysb_kernel.output.vega_keys import KEYS
from tests.output.test_charts import ALTAIR, VEGA_LITE
from tests.support.filtering import display

SCRIPT = Path(__file__).parents[1] / "support/vega_scenes.mjs"


def scenes(charts: list[dict], view: str = "plain") -> list[dict]:
    done = subprocess.run(
        ["node", SCRIPT, view], input=json.dumps(charts), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def point(**mark: object) -> dict:
    return {"data": {"values": [{"a": "ur", "b": "l(a#b)"}]}, "mark": {"type": "point", **mark}}


def on_click(update: str) -> dict:
    """A chart that shows the value of an expression, once it is clicked."""
    handler = {"events": "click", "update": update}
    return point(type="text", text={"expr": "p"}) | {
        "params": [{"name": "p", "value": "", "on": [handler]}],
        "usermeta": {"used": True},
    }


# The host refuses each of these. They stand for what it might miss.
LOADING = {
    "data": {"data": {"url": "a"}, "mark": "point"},
    "an image": point(type="image", url="a"),
    "an image that needs no loader": point() | {"config": {"mark": {"image": {"src": "a"}}}},
    "a link": point(href="a"),
    "a tooltip": point(tooltip={"expr": "{image: 'a'}"}),
    "a fill": point(fill={"expr": "datum.a + datum.b"}),
    "a stroke in a list": point(stroke={"expr": "[datum.a + datum.b]"}),
    "an escaped paint": point(fill="\\75rl(a#b)"),
    "a cursor": point(cursor="url(a), auto"),
    "the chart's cursor": point() | {"params": [{"name": "cursor", "value": "url(a), auto"}]},
    "a background": point() | {"background": "url(a)"},
    "an input": point() | {"params": [{"name": "p", "bind": {"input": "image", "src": "a"}}]},
}
REACHING = {
    "a member": on_click("event.view.secret"),
    "a computed member": on_click("[event][0]['vi' + 'ew'].secret"),
    "a path": on_click("pluck([event], 'view.secret')"),
    "a copy": on_click("merge(event).view.secret"),
    "a field": on_click("event")
    | {"transform": [{"calculate": "p ? p : {view: {}}", "as": "e"}], "mark": "text"}
    | {"encoding": {"text": {"field": "e.view.secret", "aggregate": "max", "type": "nominal"}}},
}


@pytest.fixture(scope="module")
def drawn() -> dict[str, tuple[dict, dict]]:
    """Each chart's scene in Vega's own view, and in the extension's."""
    ordinary = {name: make().to_dict() for name, make in ALTAIR.items()}
    ordinary["a click"] = point() | {"params": [{"name": "p", "select": "point"}]}
    nearest = {"type": "point", "nearest": True, "on": "pointerover", "encodings": ["x"]}
    ordinary["the nearest"] = point() | {
        "encoding": {"x": {"field": "a"}},
        "params": [{"name": "p", "select": nearest}],
    }
    ordinary["a colour"] = point(fill={"expr": "hsl(9, 1, 0.5)"})
    for chart in ordinary.values():
        chart["usermeta"] = {"used": True}
    charts = ordinary | LOADING | REACHING
    charts["an item as a row"] = on_click("modify('source_0', item())")
    both = (scenes(list(charts.values()), view) for view in ("plain", "confined"))
    return dict(zip(charts, zip(*both, strict=True), strict=True))


def test_the_extensions_view_draws_ordinary_charts_as_vega_does(drawn):
    for name in (*ALTAIR, "a click", "the nearest", "a colour"):
        plain, confined = drawn[name]
        assert plain["drawn"] and confined == plain, name
    for name in ("a click", "a brush", "zooming", "the nearest"):
        assert drawn[name][1]["selected"] not in ([], [[[1, 2]]]), name  # The brush's first value.


def test_the_extensions_view_loads_nothing_for_a_chart_that_was_not_filtered(drawn):
    loads = {name: [bool(scene["addresses"]) for scene in drawn[name]] for name in LOADING}
    assert loads == {name: [True, False] for name in LOADING}


def test_no_expression_reaches_the_page_in_the_extensions_view(drawn):
    reads = {name: ["of the page" in str(scene) for scene in drawn[name]] for name in REACHING}
    assert reads == {name: [True, False] for name in REACHING}


def test_an_item_of_the_scene_cannot_become_a_row_that_transforms_write_to(drawn):
    assert [scene["picture"].count("<text") for scene in drawn["an item as a row"]] == [2, 1]


# Each is code if it is pasted bare, or between one kind of quote. The rest are parts of addresses.
PROBES = ("probe@(1)", "'+probe@(1)+'", '"+probe@(1)+"', "probe@.a+1", "probe@\\", "ur", "l(a#b)")
ROWS = [{"kind": "ur", "a": "l(a#b)", "Weight (kg)": 1, "day": "2020-01-01"}]


def places(value: object) -> Iterator[dict]:
    if isinstance(value, dict):
        yield value
        value = [member for key, member in value.items() if key not in ("data", "datasets")]
    for member in value if isinstance(value, list) else ():
        yield from places(member)


def is_passed(chart: dict) -> bool:
    return VEGA_LITE in display({VEGA_LITE: chart})[0]


def generated(seed: int, count: int) -> Iterator[dict]:
    """Ordinary charts, each with a few changes that the filter has let through."""
    rng = random.Random(seed)
    charts = [make().to_dict() for make in ALTAIR.values()] + SEEDS
    parts = [part for chart in charts for place in places(chart) for part in place.items()]
    parts = [part for part in parts if part[0] not in ("$schema", "config", "data", "datasets")]
    # The keys that take more than a plain word somewhere. The others are tried less often.
    loose = [key for key in sorted(KEYS) if is_passed({"transform": [{key: "a(1)"}]})]
    for _ in range(count):
        chart = copy.deepcopy(rng.choice(charts)) | {"data": {"values": ROWS}}
        chart.pop("datasets", None)
        for change in range(3):
            probe = rng.choice(PROBES).replace("@", str(change))
            key = rng.choice(rng.choice([loose, loose, loose, sorted(KEYS - {"data"})]))
            inner = {rng.choice(loose): probe}
            value = rng.choice([probe, probe, probe, [probe, probe], inner, [inner]])
            if change == 0 and rng.random() < 0.5:
                key, value = rng.choice(parts)
            # In many places at once, since Vega-Lite reads a key in few of them.
            for place in [place for place in places(chart) if rng.random() < 0.5]:
                before = dict(place)
                place[key] = copy.deepcopy(value)
                if not is_passed(chart):
                    place.clear()
                    place.update(before)
        yield chart


NUMBER, KIND = {"field": "Weight (kg)", "type": "quantitative"}, {"field": "kind"}
DAY = {"field": "day", "type": "temporal"}
# What Altair's charts above leave out, since a change is made only in an object that is there.
SEEDS = [
    json.loads(json.dumps(chart))
    for chart in (
        {
            "mark": {"type": "bar", "tooltip": True},
            "encoding": {
                "x": NUMBER | {"bin": {"maxbins": 3}, "scale": {}, "axis": {}},
                "y": {"aggregate": "count", "stack": "normalize"},
                "color": KIND | {"legend": {}, "scale": {"domain": ["ur"]}},
            },
            "config": {"bar": {}, "scale": {}, "axis": {}, "legend": {}, "mark": {}},
        },
        {
            "mark": {"type": "line", "point": {}},
            "encoding": {
                "x": DAY | {"timeUnit": {"unit": "month"}, "scale": {}},
                "y": NUMBER | {"impute": {"keyvals": {"stop": 2}}},
                "row": KIND | {"header": {"labelExpr": "datum.label"}, "sort": {"op": "count"}},
            },
        },
        {
            "mark": {"type": "text"},
            "encoding": {
                "text": NUMBER | {"aggregate": {"argmax": "a"}},
                "tooltip": [KIND, DAY, NUMBER],
                "fill": KIND | {"scale": None, "condition": {"test": KIND | {"lt": 1}, "value": 1}},
                "x": {"datum": 1, "type": "quantitative", "bandPosition": 0.5},
            },
            "transform": [{"filter": NUMBER | {"range": [0, 9]}}, {"bin": {}, **NUMBER, "as": "b"}],
        },
        {
            "mark": {"type": "arc"},
            "encoding": {"theta": NUMBER, "color": KIND | {"sort": ["ur"]}, "order": KIND},
        },
        {
            "mark": {"type": "errorbar", "ticks": {}},
            "encoding": {"x": NUMBER, "y": KIND, "yOffset": KIND | {"scale": {}}},
        },
        {
            "mark": {"type": "circle"},
            "projection": {},
            "encoding": {"latitude": NUMBER, "longitude": {"datum": 1}, "shape": KIND},
            "params": [{"name": "p", "select": {"type": "interval", "mark": {}}, "value": {}}],
        },
        {
            "mark": {"type": "rect"},
            "encoding": {
                "x": KIND | {"axis": {"gridColor": {"condition": {"test": "1", "value": "red"}}}},
                "y": DAY | {"timeUnit": "binnedyear"},
                "color": NUMBER | {"legend": {}},
            },
            "params": [{"name": "p", "select": {"type": "point", "fields": ["a"]}, "value": [{}]}],
        },
    )
]


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 300), pytest.param(1, 4000, marks=pytest.mark.slow)]
)
def test_what_the_filter_passes_has_no_address_and_no_text_as_code(seed, count):
    charts = list(generated(seed, count))
    results = scenes(charts)
    faults = [(r, c) for r, c in zip(results, charts, strict=True) if r["addresses"] or r["code"]]
    assert faults == []
    assert sum(result["drawn"] for result in results) > count / 3


def test_a_probe_that_becomes_code_is_noticed():
    bare, _, quoted = (probe.replace("@", "0") for probe in PROBES[:3])
    encodings = [
        {"latitude": {"datum": bare}, "longitude": NUMBER},
        {"text": NUMBER | {"format": quoted}},
    ]
    charts = [point(type="text") | {"encoding": encoding} for encoding in encodings]
    assert not any(map(is_passed, charts))
    assert [scene["code"] for scene in scenes(charts)] == [["probe0"]] * 2
