import io
import json

import numpy as np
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


def test_a_chart_with_its_own_data_is_sent_as_it_is():
    assert display({VEGA_LITE: CHART}) == ({VEGA_LITE: CHART}, [])


@pytest.mark.parametrize(
    "change",
    [
        {"data": {"url": "a"}},
        {"mark": {"type": "bar", "cursor": "a"}},
        {"transform": [{"calculate": "1", "as": "a"}]},
        {"transform": [{"filter": "a"}]},
        {"params": [{"name": "p", "bind": {"name": "a"}}]},
        {"encoding": {"tooltip": [{"field": "b", "title": "image"}]}},
        {"encoding": {"text": {"format": '") + a("'}}},
        {"datasets": {"rows": [{"b": {"image": "a"}}]}},
        {"datasets": {"rows": [{"b": "URL(/a#b)"}]}},
        {"data": {"values": [{"b": r"\75rl(/a#b)"}]}},
        {"usermeta": {"embedOptions": {"patch": "a"}}},
    ],
    ids=json.dumps,
)
def test_a_chart_that_could_load_or_compute_is_withheld(change):
    data, [withheld] = display({VEGA_LITE: CHART | change})
    assert (data, withheld[:2]) == ({}, (VEGA_LITE, "outputs=trusted"))
