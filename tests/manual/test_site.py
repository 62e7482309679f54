"""The manual builds as a site, in which every page is listed and every link leads somewhere."""

import subprocess
import sys

from tests.support.manual import DOCS


def test_the_site_builds_with_no_warning(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(build, cwd=DOCS.parent, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert (
        "<code>ALLOW|udp|time.example.org|123|OUT</code>" in (tmp_path / "network.html").read_text()
    )
    assert 'href="changelog.html"' in (tmp_path / "index.html").read_text()
