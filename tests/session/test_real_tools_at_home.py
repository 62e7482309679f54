"""Real libraries, with no profile file, beside a person's home. `conformance/test_home.py` has the
same cases without the heavy imports, under every provider."""

import os

from pysb_kernel import Session


def test_pandas_matplotlib_and_dask_reach_the_persons_files_or_say_so(tmp_path):
    home = tmp_path / "home"
    for name, text in {
        ".config/matplotlib/matplotlibrc": "lines.linewidth: 7",
        ".config/dask/dask.yaml": "answer: 42",
        "proj/notebooks/a.txt": "",
    }.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    settings = "import dask, matplotlib as m\n"
    settings += "m.rcParams['lines.linewidth'], dask.config.get('answer', 0)"
    saving = "import pandas; pandas.DataFrame({'a': [1]}).to_csv('~/results.csv', index=False)"
    options = {"cwd": home / "proj/notebooks", "environ": os.environ | {"HOME": str(home)}}

    with Session(**options) as session:
        result = session.run(settings)
        assert result.value == (1.5, 0)
        assert {(denial.rule, denial.notice) for denial in result.denials} == {
            (f"expose-ro={home}/.config/matplotlib/matplotlibrc", True),
            (f"expose-ro={home}/.config/dask", True),
        }
        (refused,) = session.run(saving).denials
        assert refused.rule == f"expose-rw={home}/results.csv"
        for denial in (*result.denials, refused):
            session.accept(denial.id, scope="saved")

    with Session(**options) as session:
        results = [session.run(code) for code in (settings, saving)]
        assert [(each.value, each.denials) for each in results] == [((7, 42), []), (None, [])]
    assert (home / "results.csv").read_text() == "a\n1\n"
