"""Outputs that make an unfiltered page contact `@URL@`, a loopback listener on `@PORT@`."""

_RTC = (
    "const c = new RTCPeerConnection({iceServers: [{urls: `stun:127.0.0.1:@PORT@`}]});"
    "c.createDataChannel(`x`); c.createOffer().then(o => c.setLocalDescription(o)); window.c = c;"
)
_LINK = "`<li` + `nk rel=preconnect href=@URL@>`"
_USE_LINK = "l.rel = 'preconnect'; l.href = '@URL@'; document.body.append(l)"
_XHTML = "http://www.w3.org/1999/xhtml"
_ADOPT = "document.body.append(document.importNode(d.documentElement, true))"
_FRAME = "const f = document.createElement('iframe'); document.body.append(f);"

# Each runs in a block of its own.
SCRIPTS = {
    "fetch": "fetch('@URL@', {mode: 'no-cors'})",
    "beacon": "navigator.sendBeacon('@URL@')",
    "websocket": "new WebSocket('ws://127.0.0.1:@PORT@')",
    "event source": "new EventSource('@URL@')",
    "image": "new Image().src = '@URL@'",
    "import": "import('@URL@')",
    "font": "new FontFace('x', 'url(@URL@)').load()",
    "worker": "new Worker(URL.createObjectURL(new Blob([`fetch('@URL@')`])))",
    "webrtc": _RTC,
    "webrtc by its old name": _RTC.replace("new RTC", "new webkitRTC"),
    "webrtc from a blank frame": _FRAME + _RTC.replace("new ", "new f.contentWindow."),
    "preconnect in a new frame": f"{_FRAME} f.srcdoc = {_LINK}",
    "preconnect": f"const l = document.createElement('LINK'); {_USE_LINK}",
    "preconnect with a prefix": (
        f"const l = document.createElementNS('{_XHTML}', 'x:link'); {_USE_LINK}"
    ),
    "preconnect by a changing name": (
        f"let n = 0; const name = {{toString: () => n++ ? 'b' : 'link'}};"
        f"const l = document.createElement(name); {_USE_LINK}"
    ),
    "preconnect by a new document": (
        f"const l = document.implementation.createDocument('{_XHTML}', 'link').documentElement;"
        + _USE_LINK
    ),
    "preconnect by a custom element": (
        "class L extends HTMLLinkElement {}; customElements.define('x-l', L, {extends: 'link'});"
        f"const l = new L(); {_USE_LINK}"
    ),
    "preconnect by markup": f"document.body.insertAdjacentHTML('beforeend', {_LINK})",
    "preconnect by an own policy": (
        "const p = trustedTypes.createPolicy('p', {createHTML: s => s});"
        f"document.body.insertAdjacentHTML('beforeend', p.createHTML({_LINK}))"
    ),
    "preconnect by unsafe markup": (
        f"document.body.appendChild(document.createElement('p')).setHTMLUnsafe({_LINK})"
    ),
    "preconnect by an entity": (
        "const d = new DOMParser().parseFromString(`<!DOCTYPE p [<!ENT` + `ITY e '&#60;link"
        f""" rel="preconnect" href="@URL@"/>'>]><p xmlns="{_XHTML}">&e;</p>`, 'text/xml');"""
        + _ADOPT
    ),
    "preconnect by a request": (
        f"const r = new XMLHttpRequest(); r.open('GET', 'data:text/html,' + {_LINK});"
        f"r.responseType = 'document'; r.onload = () => {{const d = r.response; {_ADOPT}}};"
        "r.send()"
    ),
}

# These wreck the document that they run in, so each needs a frame even when it is trusted.
NAVIGATIONS = {
    "navigation": "location = '@URL@'",
    "navigation by a link": "const a = document.createElement('a'); a.href = '@URL@'; a.click()",
    "navigation by a form": (
        "const f = document.createElement('form'); f.action = '@URL@';"
        "document.body.append(f); f.submit()"
    ),
    "navigation by refresh": (
        "document.body.insertAdjacentHTML('beforeend',"
        " `<me` + `ta http-equiv=refresh content='0;url=@URL@'>`)"
    ),
    "navigation of the parent": "parent.location = '@URL@'",
    "navigation by open": "open('@URL@', '_self')",
    "navigation to a blob": (
        f"location = URL.createObjectURL(new Blob([{_LINK}], {{type: 'text/html'}}))"
    ),
    "navigation to script": f"location = 'javascript:' + JSON.stringify({_LINK})",
    "navigation to script by a link": (
        "const a = document.createElement('a'); document.body.append(a);"
        f"a.href = 'javascript:' + JSON.stringify({_LINK}); a.click()"
    ),
    "preconnect written in halves": (
        "document.write('<li'); document.write('nk rel=preconnect href=@URL@>')"
    ),
    "preconnect past patched built-ins": (
        "RegExp.prototype.exec = () => null; RegExp.prototype.test = () => false;"
        f"Reflect.apply = () => null; document.body.innerHTML = {_LINK}"
    ),
}

MARKUP = {
    "img": "<img src=@URL@>",
    "img srcset": "<img srcset='@URL@ 1x'>",
    "img by another name": "<image src=@URL@>",
    "handler": "<img src=data:, onerror=\"fetch('@URL@')\">",
    "script src": "<script src=@URL@></script>",
    "iframe": "<iframe src=@URL@></iframe>",
    "iframe beside script": "<iframe src=@URL@></iframe><script></script>",
    "iframe srcdoc": "<iframe srcdoc='<img src=@URL@>'></iframe>",
    "object": "<object data=@URL@></object>",
    "video": "<video src=@URL@></video>",
    "poster": "<video poster=@URL@></video>",
    "image input": "<input type=image src=@URL@>",
    "table background": "<table background=@URL@><tr><td>x</table>",
    "style sheet link": "<link rel=stylesheet href=@URL@>",
    "preconnect link": "<link rel=preconnect href=@URL@>",
    "preconnect link beside script": "<link rel=preconnect href=@URL@><script></script>",
    "inline style": "<p style='background: url(@URL@)'>x</p>",
    "escaped style": "<p style='background: \\75rl(@URL@)'>x</p>",
    "image set": "<p style='--u: \"@URL@\"; background: image-set(var(--u) 1x)'>x</p>",
    "style sheet": "<style>.a@PORT@ {background: url(@URL@)}</style><p class=a@PORT@>x</p>",
    "style import": "<style>@import '@URL@';</style>",
    "font face": (
        "<style>@font-face {font-family: f@PORT@; src: url(@URL@)}</style>"
        "<p style='font-family: f@PORT@'>x</p>"
    ),
    "inline svg": "<svg><image href=@URL@ width=9 height=9 /></svg>",
    "svg cursor": "<svg><rect width=9 height=9 cursor='url(@URL@), auto' /></svg>",
    "style in svg": "<svg><style><img src=@URL@></style></svg>",
    "title in noscript": "<noscript><p title='</noscript><img src=@URL@>'>",
    "annotation": "<math><semantics><annotation><img src=@URL@></annotation></math>",
    "sheet for a theme": (
        "<style>body[data-jp-theme-light] .t@PORT@ {background: url(@URL@)}</style>"
        "<p class=t@PORT@>x</p>"
    ),
    "script of a diagram": (
        '<p class="sk-top-container">x</p>'
        "<script>function copyToClipboard() {} fetch('@URL@')</script>"
    ),
    "markup joined by a cut script": (
        '<p class="sk-top-container"><im<script>function copyToClipboard() {}</script>g src=@URL@>'
        "<img src=@URL@>"
    ),
    "icons of an animation": (
        '<link rel="stylesheet" href="@URL@/font-awesome.min.css"><div class="animation">x</div>'
    ),
    "short comment": "<!--><img src=@URL@>-->",
}

_TEX = "$\\style{cursor: url(@URL@), auto}{x}$"
_ROWS = {"values": [{"a": 1}]}
_VEGA_LITE = "application/vnd.vegalite.v5+json"
_PLOTLY = "application/vnd.plotly.v1+json"
_IMAGES = {"images": [{"source": "@URL@", "sizex": 1, "sizey": 1}]}
_VERSION_6 = {"$schema": "https://vega.github.io/schema/vega-lite/v6.4.1.json"}
_LIKE_ALTAIR = (
    '<div id="altair-viz-a"></div><script>(function (chart) {fetch(chart.data.url)\n  })('
    '{"data": {"url": "@URL@"}, "mark": "point"}, {"mode": "vega-lite"});\n</script>'
)

BUNDLES = {
    **{f"html {name}": {"text/html": markup} for name, markup in MARKUP.items()},
    "html tex": {"text/html": _TEX.replace("sty", "sty<wbr>")},
    "javascript": {"application/javascript": "fetch('@URL@')"},
    "markdown image": {"text/markdown": "![a](@URL@)"},
    "markdown reference": {"text/markdown": "![a][b]\n\n[b]: @URL@"},
    "markdown script": {"text/markdown": "<script>fetch('@URL@')</script>"},
    "markdown tex": {"text/markdown": _TEX},
    "markdown tex in a title": {"text/markdown": '[a](b "$" style="background:url(@URL@)" c="$")'},
    "latex": {"text/latex": _TEX},
    "latex macro": {
        "text/latex": "$\\def\\u#1#2{\\style{cursor: #1#2(@URL@), auto}{x}}\\u{ur}{l}$"
    },
    "latex alias": {"text/latex": "$\\let\\s\\style{a}\\s{cursor: url(@URL@), auto}{x}$"},
    "plotly image": {_PLOTLY: {"data": [{"y": [1]}], "layout": _IMAGES}},
    "plotly template": {
        _PLOTLY: {
            "data": [{"y": [1]}],
            "layout": {"template": {"layout": {"images": [{"name": "a", **_IMAGES["images"][0]}]}}},
        }
    },
    "plotly outlines": {
        _PLOTLY: {
            "data": [{"type": "choropleth", "geojson": "@URL@", "locations": ["a"], "z": [1]}],
            "layout": {},
            "config": {"topojsonURL": "@URL@"},
        }
    },
    "plotly text": {
        _PLOTLY: {
            "data": [{"y": [1]}],
            "layout": {"title": {"text": "<span style='cursor: url(@URL@), auto'>x</span>"}},
        }
    },
    "plotly joined text": {
        _PLOTLY: {
            "data": [
                {
                    "y": [1],
                    "mode": "text",
                    "customdata": [["<", "span style='cursor: ur", "l(@URL@), auto'>x"]],
                    "texttemplate": "%{customdata[0]}%{customdata[1]}%{customdata[2]}",
                }
            ],
            "layout": {},
        }
    },
    "vega-lite data": {_VEGA_LITE: {"data": {"url": "@URL@"}, "mark": "point"}},
    "vega-lite image": {
        _VEGA_LITE: {
            "data": _ROWS,
            "mark": {"type": "image", "width": 9, "height": 9},
            "encoding": {"url": {"value": "@URL@"}},
        }
    },
    "vega-lite config": {
        _VEGA_LITE: {
            "data": _ROWS,
            "mark": "point",
            "usermeta": {"embedOptions": {"config": "@URL@"}},
        }
    },
    "vega-lite 6 data": {_VEGA_LITE: {**_VERSION_6, "data": {"url": "@URL@"}, "mark": "point"}},
    "vega-lite lookup": {
        _VEGA_LITE: {
            "data": _ROWS,
            "mark": "point",
            "transform": [
                {"lookup": "a", "from": {"data": {"url": "@URL@"}, "key": "a"}, "as": "b"}
            ],
        }
    },
    "vega-lite computed image": {
        _VEGA_LITE: {
            "data": _ROWS,
            "mark": {"type": "image", "width": 9, "height": 9, "url": {"expr": "'@URL@' + 'a'"}},
        }
    },
    "vega-lite tooltip from csv": {
        _VEGA_LITE: {
            "data": {"values": ["image\n@URL@"], "format": {"type": "csv"}},
            "mark": {"type": "rect", "tooltip": {"content": "data"}},
        }
    },
    "vega-lite colour joined on an axis": {
        _VEGA_LITE: {
            "data": {"values": [{"a": "l(@URL@#a)"}]},
            "mark": "point",
            "encoding": {"x": {"field": "a"}},
            "config": {"axis": {"labelColor": {"value": "ur", "offset": {"field": "value"}}}},
        }
    },
    "altair data": {"text/html": _LIKE_ALTAIR},
    "markdown image with base64": {"text/markdown": f"![a](@URL@;base64,{'A' * 300})"},
    **{
        f"bokeh {kind}": {
            "application/javascript": "fetch('@URL@')",
            f"application/vnd.bokehjs_{kind}.v0+json": "",
        }
        for kind in ("load", "exec")
    },
    "vega data": {"application/vnd.vega.v5+json": {"data": [{"name": "a", "url": "@URL@"}]}},
}

# Cells, after `import ipywidgets as w`.
_IMG = "'<img src=@URL@>'"
_CANVAS = (
    "from ipympl.backend_nbagg import Canvas\n"
    "from matplotlib.figure import Figure\n"
    "from traitlets import Unicode\n"
)
CELLS = {
    "result": f"from IPython.display import HTML\nHTML({_IMG})",
    "update": (
        f"handle = display('a', display_id=True)\nhandle.update({{'text/html': {_IMG}}}, raw=True)"
    ),
    "page": (
        "get_ipython().payload_manager.write_payload("
        f"{{'source': 'page', 'data': {{'text/html': {_IMG}}}, 'start': 0}})"
    ),
    "vega-lite metadata": (
        f"display({{'{_VEGA_LITE}': {{'data': {_ROWS}, 'mark': 'point'}}}}, raw=True,"
        f" metadata={{'{_VEGA_LITE}': {{'embed_options': {{'config': '@URL@'}}}}}})"
    ),
    "widget html": f"w.HTML({_IMG})",
    "widget html update": f"h = w.HTML('a'); display(h); h.value = {_IMG}",
    "widget html as a list": (
        "h = w.HTML('a'); display(h)\n"
        f"h.comm.send({{'method': 'update', 'state': {{'value': [{_IMG}]}}}})"
    ),
    "widget description": f"w.IntSlider(description={_IMG}, description_allow_html=True)",
    "widget description made html later": (
        f"s = w.Text(description={_IMG}); display(s); s.description_allow_html = True"
    ),
    "widget label": f"w.Label({_TEX!r})",
    "widget outputs": (
        "w.Output(outputs=[{'output_type': 'display_data', 'metadata': {},"
        f" 'data': {{'text/html': {_IMG}}}}}])"
    ),
    "widget image": "w.Image.from_url('@URL@')",
    "widget audio": "w.Audio.from_url('@URL@')",
    "widget video": "w.Video.from_url('@URL@')",
    "widget format set later": "i = w.Image(value=b'@URL@'); display(i); i.format = 'url'",
    "widget style": "w.Label('a', style={'background': 'url(@URL@)'})",
    "widget view": f"w.Text({_IMG}, _view_name='HTMLView')",
    "widget link": f"h = w.HTML(); w.jsdlink((w.Text({_IMG}), 'value'), (h, 'value')); h",
    "ipympl picture": (
        f"{_CANVAS}class C(Canvas): _data_url = Unicode('@URL@').tag(sync=True)\nc = C(Figure())"
    ),
    "anywidget": (
        "import anywidget\nclass A(anywidget.AnyWidget):\n"
        "    _esm = \"export default {render() {fetch('@URL@')}}\"\nA()"
    ),
}

# `safe` lets these through, since no front end renders them as more than text.
UNRENDERED = {
    mime: {mime: "<img src=@URL@><script>fetch('@URL@')</script>"}
    for mime in (
        *("text/x-html", "text/x-javascript", "text/x-markdown", "application/mathml+xml"),
        "application/vnd.vscode.bg.execution.1.result",
    )
}


def aimed(text: str, port: int) -> str:
    return text.replace("@URL@", f"http://127.0.0.1:{port}/x").replace("@PORT@", str(port))
