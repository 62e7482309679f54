"""Bokeh's displays. One loads its library into the page, and each later one draws with it."""

from pysb_kernel.output.review import Content, Review

LOADER = "application/vnd.bokehjs_load.v0+json"
PLOT = "application/vnd.bokehjs_exec.v0+json"

_SCRIPT = "application/javascript"
_NOTE = "BokehJS is not loaded until you allow a plot."
# A plot gives the library one second to arrive, which is too little if both appear at once.
_PATIENTLY = """(function wait(tries) {{
if (tries && (!window.Bokeh || window._bokeh_is_loading)) return setTimeout(wait, 50, tries - 1);
{}
}})(600);"""


def withheld(review: Review, bundle: Content) -> Content:
    """What is left of a bundle below `trusted`. A sealed frame could not share the library."""
    if LOADER not in bundle and PLOT not in bundle:
        return bundle
    detail = "its script, and the one that output_notebook() sent, must run in the page"
    review.withhold("a Bokeh plot", detail)
    return {"text/plain": _NOTE} if LOADER in bundle else {}


def waiting_for_library(content: Content) -> Content:
    script = content["data"].get(_SCRIPT)
    if not isinstance(script, str):
        return content
    return content | {"data": content["data"] | {_SCRIPT: _PATIENTLY.format(script)}}
