import io
import json

import altair as alt
import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
import pytest
from matplotlib.figure import Figure

from tests.support.filtering import display

SVG, PLOTLY = "image/svg+xml", "application/vnd.plotly.v1+json"
VEGA_LITE = "application/vnd.vegalite.v5+json"


def test_a_matplotlib_svg_is_sent_as_it_is():
    figure, text = Figure(), io.StringIO()
    axes = figure.subplots()
    axes.imshow(np.eye(2))
    axes.bar([0], [1], hatch="//")
    axes.set_title("a < b & $c^2$")
    figure.savefig(text, format="svg")
    assert display({SVG: text.getvalue()}) == ({SVG: text.getvalue()}, [])


NOT_INERT = {
    "script": ("<svg><script>a</script></svg>", 1),
    "a handler": ("<svg onload='a'/>", 1),
    "a remote image": ("<svg xmlns:x='a'><image x:href='//a'/></svg>", 1),
    "a remote paint": ("<svg><g style='fill: url(//a)'/></svg>", 1),
    "a comment that HTML ends early": ("<svg><!--><img src=a>--></svg>", 1),
    "character data": ("<svg><desc><![CDATA[><img src=a>]]></desc></svg>", 1),
    "entities": ("<!DOCTYPE svg [<!ENTITY a 'b'>]><svg>&a;</svg>", 0),
    "a sheet for the whole page": ("<svg><style>* {display: none}</style></svg>", 0),
    "a page's class": ("<svg class='jp-Dialog'/>", 0),
    "script as metadata": ("<svg xmlns:dc='http://www.w3.org/2000/svg'><dc:script/></svg>", 0),
    "an animation": ("<svg><animate attributeName='x'/></svg>", 0),
}


@pytest.mark.parametrize(("source", "reports"), NOT_INERT.values(), ids=NOT_INERT)
def test_any_other_svg_becomes_an_image(source, reports):
    data, withheld = display({SVG: source})
    assert list(data) == ["text/html"] and len(withheld) == reports
    assert data["text/html"].startswith('<img src="data:image/svg+xml;base64,')


FIGURES = {
    "scatter": lambda: px.scatter(x=[1, 2], y=[3, 4], color=["<5", "a"], title="<b>A</b><br>b"),
    "quoted": lambda: px.bar(x=["Côte d'Ivoire"], y=[1], title='<span style="color: red">a</span>'),
    "picture": lambda: px.imshow(np.zeros((2, 2, 3), "u1")),
    "animation": lambda: px.bar(x=[1, 1], y=[1, 2], animation_frame=["source", "choropleth"]),
    "sankey": lambda: go.Figure(go.Sankey(link={"source": [0], "target": [1], "value": [1]})),
    "constraint": lambda: go.Figure(go.Contour(z=[[1]], name="a's", contours={"operation": "<"})),
    "surface": lambda: go.Figure(go.Surface(z=np.eye(2), colorscale="Viridis")),
}


@pytest.mark.parametrize("make", FIGURES.values(), ids=FIGURES)
def test_a_plotly_figure_is_sent_as_it_is(make):
    bundle = {PLOTLY: json.loads(make().to_json()) | {"config": {"displayModeBar": False}}}
    assert display(bundle) == (bundle, [])


def button(*arguments: object) -> dict[str, object]:
    return {"layout": {"updatemenus": [{"buttons": [{"args": list(arguments)}]}]}}


LOADING_FIGURES = {
    "a map": {"data": [{"type": "scattermap", "name": "//a"}]},
    "a map in a frame": {"frames": [{"data": [{"type": "scattergeo", "name": "//a"}]}]},
    "a map by a template": {
        "data": [{"geojson": "//a"}],
        "layout": {"template": {"data": {"scatter": [{"type": "scattergeo"}]}}},
    },
    "a map by a button": button({"type": ["scattermap"], "name": "//a"}),
    "a map by an indexed path": button({"type[0]": "scattermap", "name": "//a"}),
    "an image": {"layout": {"images": [{"source": "//a"}]}},
    "an image by a button": button("images[0].source", "//a"),
    "an image by a path": button({"images[0].source": "//a"}),
    "an image in a frame": {"frames": [{"layout": {"images": [{"source": "//a"}]}}]},
    "a colour that ends its rule": {"layout": {"modebar": {"color": "rgb(0,0,0)}*{b:url(//a)"}}},
    "a server": {"config": {"plotlyServerURL": "//a"}},
    "an icon": {"config": {"modeBarButtonsToAdd": [{"icon": {"svg": "//a"}}]}},
}


@pytest.mark.parametrize("figure", LOADING_FIGURES.values(), ids=LOADING_FIGURES)
def test_a_plotly_figure_loses_what_it_would_load(figure):
    data, [withheld] = display({PLOTLY: figure})
    assert "//a" not in json.dumps(data) and withheld.rule == "outputs=trusted"


CHART = {
    "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
    "config": {"view": {"continuousWidth": 300}},
    "data": {"name": "rows"},
    "datasets": {"rows": [{"url": "it's text", "b": 1}]},
    "mark": {"type": "bar", "tooltip": True},
    "encoding": {"x": {"field": "url"}, "y": {"aggregate": "sum", "field": "b", "title": "B (m)"}},
    "params": [{"name": "p", "select": {"type": "interval"}, "bind": "scales"}],
}


MARK = {"usermeta": {"sandboxed": True}}


@pytest.mark.parametrize("change", [{}, MARK, {"usermeta": {"sandboxed": False}}])
def test_a_chart_with_its_own_data_only_gains_the_mark_that_has_it_confined(change):
    assert display({VEGA_LITE: CHART | change}) == ({VEGA_LITE: CHART | MARK}, [])
    assert display({VEGA_LITE: CHART}, "trusted") == ({VEGA_LITE: CHART}, [])


def test_a_chart_of_version_6_goes_under_the_type_that_front_ends_draw():
    assert display({"application/vnd.vegalite.v6.json": CHART}) == ({VEGA_LITE: CHART | MARK}, [])


CARS = pd.DataFrame(
    {
        "Weight (kg)": [1.5, None],
        "a.b": [1, 2],
        "kind": ["image", 'Côte d\'Ivoire (west) "a"'],
        "day": pd.to_datetime(["2020-01-01", "2021-02-03"]),
    }
)
BASE = alt.Chart(CARS).mark_bar(clip=True, cursor="pointer").encode(x="Weight (kg)", y="kind")
BRUSH = alt.selection_interval(encodings=["x"], value={"x": [1, 2]})
LEGEND = alt.selection_point(fields=["kind"], bind="legend", on="pointerover", nearest=True)
LIMIT = alt.param(value=1, bind=alt.binding_range(min=0, max=9, name="Limit (kg): "))
COLUMN = alt.param(value="a.b", bind=alt.binding_select(options=["a.b", "Weight (kg)"]))
ALTAIR = {
    "titles": lambda: BASE.encode(alt.X("a\\.b:Q", title="Fisher's width <5")).properties(
        title=alt.Title('Images per class, "raw"', subtitle=["a", "image"])
    ),
    "zooming": lambda: BASE.encode(tooltip=["kind", "day"]).interactive(),
    "a brush": lambda: (
        BASE.encode(
            color=alt.when(BRUSH).then("kind").otherwise(alt.value("rgba(0, 0, 0, 0.5)"))
        ).add_params(BRUSH)
        | BASE.transform_filter(BRUSH)
    ),
    "a legend": lambda: BASE.encode(color="kind").add_params(LEGEND),
    "a slider": lambda: BASE.transform_filter(alt.datum["Weight (kg)"] / 2 > LIMIT).add_params(
        LIMIT
    ),
    "a chosen column": lambda: BASE.transform_calculate(c=f"datum[{COLUMN.name}]").add_params(
        COLUMN
    ),
    "a calculation": lambda: BASE.transform_calculate(c="upper(datum.kind) + ' (' + log(2) + ')'"),
    "a condition": lambda: BASE.encode(
        color=alt.condition(alt.datum.kind == "image", alt.value("red"), alt.value("#00f"))
    ),
    "a label": lambda: BASE.encode(
        alt.X("a:Q").axis(format="$,.0f", labelExpr="datum.label + 'k'")
    ),
    "an order": lambda: BASE.encode(alt.Y("kind").sort(list(CARS.kind))),
    "months": lambda: BASE.encode(y="yearmonth(day):T", color="mean(Weight (kg))"),
    "a box plot": lambda: BASE.mark_boxplot(extent="min-max").configure_axis(labelFont="A, 'B'"),
    "a regression": lambda: BASE + BASE.transform_regression("Weight (kg)", "a").mark_line(),
    "facets": lambda: BASE.transform_fold(["Weight (kg)"]).facet("kind", columns=2),
    "repeats": lambda: BASE.encode(alt.X(alt.repeat(), type="quantitative")).repeat(
        ["Weight (kg)"]
    ),
    "a gradient": lambda: BASE.mark_area(
        color=alt.Gradient(gradient="linear", stops=[alt.GradientStop(color="red", offset=0)])
    ).encode(alt.Stroke("kind").legend(offset=2)),
    "a layer for each column": lambda: BASE.encode(
        alt.X(alt.repeat("layer"), type="quantitative"), color=alt.datum(alt.repeat("layer"))
    ).repeat(layer=["Weight (kg)"]),
    "the nearest of a pivot": lambda: (
        BASE.transform_pivot("day", "a")
        .transform_calculate(c="datum.market")
        .add_params(LEGEND)
        .properties(data=CARS.assign(kind="a"))
    ),
    "raw colours": lambda: BASE.encode(alt.Color("kind").scale(None)),
}


@pytest.mark.parametrize("level", ["safe", "scripts"])
@pytest.mark.parametrize("make", ALTAIR.values(), ids=ALTAIR)
def test_altairs_html_becomes_its_chart(make, level):
    chart = make()
    data, withheld = display(chart._repr_mimebundle_(), level)
    assert (withheld, data) == ([], {VEGA_LITE: chart.to_dict() | MARK})


def test_altairs_embedding_options_go_with_the_chart():
    with alt.renderers.enable("default", embed_options={"actions": False}):
        data, _ = display(BASE._repr_mimebundle_())
    assert data[VEGA_LITE]["usermeta"] == {"embedOptions": {"actions": False}, "sandboxed": True}


def test_a_number_that_json_cannot_hold_is_left_out_of_altairs_data():
    markup = BASE._repr_mimebundle_()["text/html"].replace(": 1.5,", ": 1e999,")
    [rows] = display({"text/html": markup})[0][VEGA_LITE]["datasets"].values()
    assert rows[0]["Weight (kg)"] is None


def test_an_altair_chart_that_fetches_is_withheld_until_trusted():
    bundle = alt.Chart("https://example.org/a.csv").mark_bar()._repr_mimebundle_()
    data, [withheld] = display(bundle)
    assert (data, withheld[:2]) == ({}, ("the chart's data.url", "outputs=trusted"))
    assert display(bundle, "trusted") == (bundle, [])


def calculating(expression: str, **rest: object) -> dict[str, object]:
    return {"transform": [{"calculate": expression, "as": "c"}], **rest}


JOINED = "datum.a + datum.b"
YEARS = {"field": "b", "timeUnit": "year"}
NEAREST = {"params": [{"name": "p", "select": {"type": "point", "nearest": True}}]}
REPEATED = {"datum": {"repeat": "repeat"}}


def on_axis(**axis: object) -> dict[str, object]:
    return {"x": {"axis": axis}}


REFUSED = [
    ({"data": {"values": ["image\n//a"], "format": {"type": "csv"}}}, "data.format"),
    ({"background": {"expr": "'image-set(\"//a\" 1x)'"}}, "background.expr"),
    (
        {"encoding": on_axis(labelColor={"value": "ur", "offset": {"field": "value"}})},
        "encoding.x.axis.labelColor.offset",
    ),
    (
        calculating(JOINED, encoding=on_axis(labelColor={"field": "value"})),
        "encoding.x.axis.labelColor.field",
    ),
    ({"config": {"style": {"encoding": {"fill": {"field": "value"}}}}}, "config.style.encoding"),
    ({"repeat": ["a(b)"], "encoding": {"latitude": REPEATED}}, "encoding.latitude.datum.repeat"),
    ({"repeat": ["a(b)"], "encoding": {"x": REPEATED | {"timeUnit": "year"}}}, "repeat"),
    (
        {"encoding": {"row": {"header": {"format": "datum.value", "labelExpr": "datum.label"}}}},
        "encoding.row.header.format",
    ),
    *(
        ({"transform": [{"filter": YEARS | {"equal": text}}]}, "transform.filter.equal")
        for text in ("'", "/", "1 in/", "unit.context")
    ),
    ({"transform": [{"impute": "a||unit"}]}, "transform.impute"),
    *(
        (NEAREST | {"mark": {"tooltip": {"expr": expression}}}, "mark.tooltip.expr")
        for expression in ("datum.mark.group", "(datum)['_svg']", "datum[p]")
    ),
    (NEAREST | {"encoding": {"x": {"field": "[mark].group"}}}, "encoding.x.field"),
    ({"params": [*NEAREST["params"], {"name": "q", "value": [{"mark": 1}]}]}, "params.value"),
    ({"data": {"url": "a"}}, "data.url"),
    ({"$schema": "https://vega.github.io/schema/vega/v5.json"}, "$schema"),
    ({"mark": "image"}, "mark"),
    ({"mark": {"type": "bar", "cursor": {"expr": "1"}}}, "mark.cursor"),
    ({"mark": {"type": "bar", "size": {"signal": "a"}}}, "mark.size.signal"),
    ({"params": [{"name": "p", "bind": {"input": "image"}}]}, "params.bind"),
    ({"params": [{"name": "p", "bind": {"input": "text", "onclick": "a"}}]}, "params.bind"),
    ({"params": [{"name": "p", "bind": {"element": "a"}}]}, "params.bind.element"),
    ({"params": [{"name": "cursor", "expr": "1"}]}, "params.name"),
    ({"params": [{"name": "p", "select": {"on": "click[a(event)]"}}]}, "params.select.on"),
    ({"params": [{"name": "p", "select": {"toggle": "a(event)"}}]}, "params.select.toggle"),
    ({"encoding": {"tooltip": [{"field": "b", "title": "image"}]}}, "encoding.tooltip.title"),
    ({"encoding": {"x": {"title": '" + a("'}}}, "encoding.x.title"),
    ({"encoding": {"x": {"field": "'] + a('"}}}, "encoding.x.field"),
    ({"encoding": {"x": {"field": "b.constructor"}}}, "encoding.x.field"),
    ({"encoding": {"text": {"format": '") + a("'}}}, "encoding.text.format"),
    ({"encoding": {"text": {"formatType": "a"}}}, "encoding.text.formatType"),
    ({"encoding": {"x": {"scale": {"padding": "a(b)"}}}}, "encoding.x.scale.padding"),
    ({"encoding": {"latitude": {"datum": "a(b)"}}}, "encoding.latitude.datum"),
    ({"encoding": {"x": {"datum": {"year": "a(b)"}}}}, "encoding.x.datum.year"),
    ({"encoding": {"x": {"axis": {"labelExpr": "'datum.label'"}}}}, "encoding.x.axis.labelExpr"),
    ({"encoding": {"x": {"axis": {"labelExpr": "1", "format": "$`"}}}}, "encoding.x.axis.format"),
    ({"transform": [{"filter": YEARS | {"equal": "a(b)"}}]}, "transform.filter.equal"),
    ({"transform": [{"impute": "a(b)"}]}, "transform.impute"),
    ({"transform": [{"calculate": "1", "as": "[image]"}]}, "transform.as"),
    ({"transform": [{"calculate": "1", "as": "toString"}]}, "transform.as"),
    ({"transform": [{"pivot": "b"}], "datasets": {"rows": [{"b": "image"}]}}, "transform.pivot"),
    (calculating(JOINED, encoding={"fill": {"scale": None}}), "encoding.fill.scale"),
    (calculating(JOINED, mark={"color": {"expr": "datum.c"}}), "mark.color.expr"),
    ({"datasets": {"rows": [{"b": {"image": "a"}}]}}, "datasets.b"),
    ({"encoding": {"xError": {"field": "b"}, "fill": {"scale": None}}}, "encoding.fill.scale"),
    ({"datasets": {"rows": [{"image": "a"}]}}, "datasets"),
    ({"datasets": {"rows": [{"b": "URL(/a#b)"}]}}, "datasets.b"),
    ({"data": {"values": [{"b": r"\75rl(/a#b)"}]}}, "data.values.b"),
    ({"usermeta": {"embedOptions": {"patch": "a"}}}, "usermeta"),
    *(
        (calculating(expression), "transform.calculate")
        for expression in (
            *("event.view", "unit.mark", "item()", "{a: 1}", "modify('a')", "datum.a.b(1)"),
            *("datum['constructor']", "datum.a[datum.b]", "datum.__proto__", "1) + (1"),
            *("/'/ + event + /'/", "1 /* ' */ + event /* ' */", r"'\x28'", "'url(/a)'"),
            *("1 +", "max(1", " "),
        )
    ),
]


@pytest.mark.parametrize(("change", "key"), REFUSED, ids=[json.dumps(c) for c, _ in REFUSED])
def test_a_chart_that_could_load_or_reach_the_page_is_withheld_by_its_key(change, key):
    data, [withheld] = display({VEGA_LITE: CHART | change})
    assert (data, withheld[:2]) == ({}, (f"the chart's {key}", "outputs=trusted"))
