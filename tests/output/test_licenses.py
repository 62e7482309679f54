import json
import sys
from pathlib import Path

LIST = "share/jupyter/labextensions/pysb-kernel/static/third-party-licenses.json"


def test_the_extension_ships_the_notices_of_the_chart_libraries_that_it_bundles():
    packages = json.loads(Path(sys.prefix, LIST).read_text())["packages"]
    notices = {package["name"]: package["extractedText"] for package in packages}
    for name in ("vega", "vega-lite", "vega-embed", "vega-tooltip", "d3-scale", "fast-json-patch"):
        assert "Copyright" in notices[name]
