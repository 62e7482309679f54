"""Java, and a cluster of the cell's own processes, with no rule for either."""

import pytest

from tests.support.conformance import allowed, open_session
from tests.support.kernels import make_project

JAVA = """
class Digest {
    public static void main(String[] words) throws Exception {
        System.out.print(java.security.MessageDigest.getInstance("SHA-256").getDigestLength());
    }
}
"""
DASK = """
import distributed
with distributed.Client({}) as client:
    total = client.submit(sum, [1, 2]).result()
total
"""


def test_java_reads_its_settings(tmp_path):
    project = make_project(tmp_path)
    (project.folder / "Digest.java").write_text(JAVA)
    with open_session(project, "landlock") as session:
        assert allowed(session, "sh('java Digest.java')") == "32"


def test_dask_starts_its_workers_with_no_question(tmp_path):
    """Its usual dashboard would listen on every interface, which is one question."""
    with open_session(make_project(tmp_path), "landlock") as session:
        assert allowed(session, DASK.format("n_workers=1, dashboard_address='127.0.0.1:0'")) == 3


@pytest.mark.slow  # It starts a process for each core.
def test_dask_as_it_comes_asks_one_question(tmp_path):
    asked = []

    def ask(denial):
        asked.append(denial.rule)
        return "once"

    project = make_project(tmp_path, "profiles: {notebook: {extends: notebook, on-denial: ask}}")
    with open_session(project, "landlock", ask=ask) as session:
        assert allowed(session, DASK.format("")) == 3
    assert len(asked) == 1 and "8787" in asked[0], asked
