"""A whole class, with every kind of submission, gets exactly the right marks."""

import pytest

from tests.support.batch import (
    KINDS,
    command,
    dask_cluster,
    finished_count,
    make_class,
    rows_of,
    started,
    wait_until,
)

FULL = pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])


@pytest.mark.parametrize("size", [len(KINDS), FULL])
def test_on_this_machine(tmp_path, size):
    students = make_class(tmp_path, size)
    result = command(*students.arguments)
    assert (result.returncode, result.stderr) == (0, "")
    students.assert_marked_exactly()

    rows = {name[4:]: row for name, row in rows_of(students.out / "marks.json").items()}
    for kind, reason in {
        "wrong.py": "assert 6 == 5",
        "looping.py": "used up the test's 3 s",
        "hungry.ipynb": "BudgetExceeded",
        "exiting.py": "exited with status 0",
        "agreeing.py": "not data",
    }.items():
        assert reason in rows[kind]["tests"][0]["message"]
    for kind, target in {"copying.py": "000-right.py", "peeking.py": "test_statistics.py"}.items():
        assert [denial["target"].endswith(target) for denial in rows[kind]["denials"]] == [True]


@pytest.mark.parametrize("size", [len(KINDS), FULL])
def test_on_dask_with_a_worker_killed_half_way(tmp_path, size):
    students = make_class(tmp_path, size)
    with (
        dask_cluster() as cluster,
        started(*students.arguments, "--scheduler", cluster.address) as grading,
    ):
        wait_until(
            lambda: finished_count(students.out) >= size // 2 or grading.poll() is not None, 1200
        )
        cluster.workers[0].kill()
        assert finished_count(students.out) < size
        said = grading.communicate()[0]
    assert grading.returncode == 0, said
    students.assert_marked_exactly()
    assert finished_count(students.out) == size
