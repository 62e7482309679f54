"""Ten notebooks of the usual kinds, each in a project with `notebooks`, `data` and `src`."""

import json
import sqlite3
from contextlib import closing

from tests.support.kernels import DENIAL, kernel_in
from tests.support.notebook_run import content_of
from tests.support.person import environment_of

#: `{port}` is that of a web server. The first four need nothing but the standard library.
NOTEBOOKS = {
    "source": [
        "%load_ext autoreload\n%autoreload 2\nimport sys\nsys.path.append('..')",
        "import json, statistics\nfrom src import features",
        "rows = features.load('../data/raw')\nlen(rows)",
        "import os, pickle, tempfile\n"
        "with tempfile.NamedTemporaryFile(dir='../models', delete=False) as file:\n"
        "    pickle.dump(statistics.mean(row['y'] for row in rows), file)\n"
        "os.replace(file.name, '../models/mean.pkl')",
    ],
    "database": [
        "import sqlite3\nshop = sqlite3.connect('../data/shop.db')",
        "totals = shop.execute('select item, sum(price) from sales group by item').fetchall()\n"
        "totals",
        "with sqlite3.connect('report.db') as report:\n"
        "    report.execute('create table if not exists totals(item, total)')\n"
        "    report.executemany('insert into totals values (?, ?)', totals)\n"
        "report.close()",
    ],
    "api": [
        "import json, pathlib, urllib.request\n"
        "site = 'http://127.0.0.1:{port}/files'\n"
        "def get(name): return json.load(urllib.request.urlopen(f'{site}/{name}'))",
        "pages = [get(f'page{n}.json') for n in range(3)]\npages",
        "cache = pathlib.Path('cache'); cache.mkdir(exist_ok=True)\n"
        "for n, page in enumerate(pages): (cache / f'{n}.json').write_text(json.dumps(page))",
    ],
    "pool": [
        "import glob, multiprocessing, os\n"
        "def clean(path):\n"
        "    lines = open(path).read().upper()\n"
        "    with open(path.replace('raw', 'processed'), 'w') as file: return file.write(lines)",
        "paths = [f'../data/raw/{n}.csv' for n in range(6)]\n"
        "with multiprocessing.get_context('fork').Pool(3) as pool: sizes = pool.map(clean, paths)\n"
        "sizes",
        "sorted(map(os.path.basename, glob.glob('../data/processed/*')))",
    ],
    "tables": [
        "from pathlib import Path\nimport pandas as pd",
        "frame = pd.concat(map(pd.read_csv, sorted(Path('../data').rglob('*.csv'))))\nframe.shape",
        "summary = frame.groupby('group').y.mean()\nprint(summary)",
        "summary.to_csv('summary.csv')\nframe.to_json('all.json', orient='records')",
    ],
    "figures": [
        "import matplotlib.pyplot as plt, numpy as np, os",
        "x, y = np.loadtxt('../data/raw/0.csv', delimiter=',', skiprows=1, usecols=(0, 1)).T",
        "os.makedirs('../reports/figures', exist_ok=True)\nplt.plot(x, y)\n"
        "for name in ('line', 'again'): plt.savefig(f'../reports/figures/{name}.png')",
    ],
    "model": [
        "import sys; sys.path.insert(0, '../src')\nimport features, joblib\n"
        "from sklearn.linear_model import LinearRegression",
        "rows = features.load('../data/raw')\n"
        "model = LinearRegression().fit([[row['x']] for row in rows], [row['y'] for row in rows])\n"
        "print(round(model.coef_[0], 3))",
        "joblib.dump(model.coef_.round(3), '../models/line.joblib')\n"
        "print(round(model.intercept_, 3), file=open('../reports/score.txt', 'w'), flush=True)",
    ],
    "settings": [
        "import json, logging, pathlib\npath = pathlib.Path('../config.json')",
        "config = json.loads(path.read_text()) if path.exists() else {}\nconfig",
        "logging.basicConfig(filename='run.log', level='INFO', format='%(message)s')\n"
        "logging.info('seed %s', config['seed'])",
    ],
    "shell": [
        "!cat ../data/raw/*.csv | wc -l",
        "%%writefile helper.py\nFACTOR = 3",
        "import helper\n!mkdir -p out && sort ../data/raw/1.csv > out/sorted.csv\nhelper.FACTOR",
    ],
    "arrays": [
        "import numpy as np, shutil\nfrom concurrent.futures import ThreadPoolExecutor",
        "def load(n): return np.loadtxt(f'../data/raw/{n}.csv', delimiter=',', skiprows=1)\n"
        "with ThreadPoolExecutor(4) as pool: stack = np.stack(list(pool.map(load, range(6))))\n"
        "stack.shape",
        "np.save('../data/processed/stack.npy', stack)\n"
        "np.load('../data/processed/stack.npy', mmap_mode='r+')[0] += 1\n"
        "shutil.copy2('../data/raw/0.csv', '../data/processed/first.csv')",
    ],
}
LIGHT = list(NOTEBOOKS)[:4]
_FEATURES = """
import csv, pathlib

def load(folder):
    files = sorted(pathlib.Path(folder).glob("*.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    return [{name: float(value) for name, value in row.items()} for row in rows]
"""


def cells_of(name, port):
    return [cell.replace("{port}", str(port)) for cell in NOTEBOOKS[name]]


def make_project(project):
    for name in (".git", "notebooks", "data/raw", "data/processed", "src", "models", "reports"):
        (project / name).mkdir(parents=True)
    for number in range(6):
        rows = "".join(f"{x},{2 * x + number},{x % 2}\n" for x in range(5))
        (project / f"data/raw/{number}.csv").write_text(f"x,y,group\n{rows}")
    with closing(sqlite3.connect(project / "data/shop.db")) as shop, shop:
        shop.execute("create table sales(item, price)")
        shop.executemany("insert into sales values (?, ?)", [("tea", 3), ("tea", 4), ("pie", 5)])
    (project / "src/__init__.py").touch()
    (project / "src/features.py").write_text(_FEATURES)
    (project / "config.json").write_text('{"seed": 7}')
    return project


def make_site(folder):
    (folder / "files").mkdir(parents=True)
    for number in range(3):
        (folder / f"files/page{number}.json").write_text(json.dumps({"page": number}))
    return folder


def files_of(project):
    """All but what Python, Jupyter and saving a rule leave there."""
    theirs = {"__pycache__", ".ipynb_checkpoints", "sandbox.yaml", "notebook.ipynb"}
    paths = [path for path in project.rglob("*") if theirs.isdisjoint(path.parts)]
    return {str(path.relative_to(project)): content_of(path) for path in paths}


def shown(outputs):
    """A cell's text and the rest of its outputs, without the denials. `outputs` are dicts."""
    text = "".join("".join(one.get("text", "")) for one in outputs).replace("\r\n", "\n")
    bundles = [one["data"] for one in outputs if "data" in one and DENIAL not in one["data"]]
    errors = [one["evalue"] for one in outputs if "evalue" in one]
    return text, [{k: "".join(v).strip() for k, v in data.items()} for data in bundles], errors


def shown_by(ran):
    kinds = ("stream", "display_data", "execute_result", "error")
    return shown([m["content"] for m in ran.messages if m["msg_type"] in kinds])


def on_ipykernel(cells, home):
    """Return the outputs of each cell, and the project's files afterwards."""
    project = make_project(home / "project")
    with kernel_in(project / "notebooks", name="python3", env=environment_of(home)) as kernel:
        runs = [kernel.run(cell) for cell in cells]
    assert all(ran.ok for ran in runs), [ran.content for ran in runs]
    return [shown_by(ran) for ran in runs], files_of(project)
