"""Libraries with threads of their own, in a fork cell and after a rollback."""

import importlib.util
import textwrap

import pytest

from tests.support.kernels import make_project
from tests.support.sessions import run, session_in, value

PROFILES = """
default: workspace
profiles:
  try: {extends: workspace, state: fork, eval-timeout: 60s}
  safe: {extends: workspace, checkpoint: true}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("copies"), PROFILES)


@pytest.fixture
def session(project):
    with session_in(project) as session:
        session.run("import os, threading, time")
        yield session


def roll_back(session, code=""):
    assert "rolled back" in session.run(f"%%sandbox safe\n{code}\nos._exit(1)").error.evalue


def library(name, setup, work, *, is_a_test_dependency=False):
    """The others run where they are installed."""
    missing = pytest.mark.skipif(not importlib.util.find_spec(name.split()[0]), reason="absent")
    marks = [] if is_a_test_dependency else [pytest.mark.slow, missing]
    return pytest.param(textwrap.dedent(setup), work, id=name, marks=marks)


POINTS = "import numpy as np; x = np.random.default_rng(0).random((3000, 8)); y = x[:, 0] > 0.5\n"
NUMBA = """
    os.environ['NUMBA_THREADING_LAYER'] = '{}'
    import numba, numpy as np
    double = numba.njit(parallel=True)(lambda x: 2 * x)
"""
LIBRARIES = [
    library(
        "polars files",
        "import polars as pl; pl.DataFrame({'a': [1, 2] * 100000}).write_parquet('a.parquet')",
        "pl.scan_parquet('a.parquet').group_by('a').agg(pl.col('a').map_batches("
        "lambda s: s.sum(), pl.Int64, returns_scalar=True).alias('n')).sort('a')"
        ".collect(engine='streaming').rows()",
        is_a_test_dependency=True,
    ),
    library(
        "duckdb",
        """
        import duckdb
        db = duckdb.connect(config={'threads': 4})
        db.sql('create table t as select range as a from range(1000000)')
        """,
        "db.sql('select a % 3, sum(a) from t group by 1 order by 1').fetchall(),"
        # This waits for the threads to end.
        "db.execute('set threads = 2; set threads = 4').fetchall()",
        is_a_test_dependency=True,
    ),
    library(
        "pyarrow",
        """
        import pyarrow as pa, pyarrow.parquet as pq
        pq.write_table(pa.table({'a': [1, 2] * 100000}), 'a.parquet', row_group_size=20000)
        """,
        "pq.read_table('a.parquet').group_by('a').aggregate([('a', 'sum')])"
        ".sort_by('a').to_pydict()",
        is_a_test_dependency=True,
    ),
    library(
        "sklearn beside polars",
        f"{POINTS}import polars as pl; from sklearn.cluster import KMeans",
        "KMeans(3, n_init=1, random_state=0).fit(x).labels_[:20].tolist(),"
        "round(float((x @ x.T).sum())), pl.DataFrame({'y': y}).group_by('y').len().height",
        is_a_test_dependency=True,
    ),
    library(
        "joblib",
        "from joblib import Parallel, delayed",
        "Parallel(2)(delayed(abs)(n) for n in range(-4, 0))",
        is_a_test_dependency=True,
    ),
    library("numexpr", f"{POINTS}import numexpr", "numexpr.evaluate('2 * x')[-1].tolist()"),
    library(
        "blosc",
        "import blosc; blosc.set_nthreads(4); data = bytes(range(256)) * 40000",
        "blosc.decompress(blosc.compress(data)) == data",
    ),
    *(
        library(f"numba {layer}", NUMBA.format(layer), "double(np.arange(9999))[-3:].tolist()")
        for layer in ("workqueue", "omp", "default")  # The default is TBB, where that loads.
    ),
    library(
        "lightgbm",
        f"{POINTS}import lightgbm as lg",
        "lg.train({'verbose': -1}, lg.Dataset(x, y), 3).predict(x[:3]).round(4).tolist()",
    ),
    library(
        "xgboost",
        f"{POINTS}import xgboost as xg",
        "xg.train({}, xg.DMatrix(x, y), 3).predict(xg.DMatrix(x[:3])).round(4).tolist()",
    ),
    library(
        "torch",
        "import torch; w = torch.ones(500, 500, requires_grad=True)",
        "float(torch.autograd.grad((w @ w).sum(), w)[0].mean())",
    ),
    library(
        "jax",
        "import jax, jax.numpy as jnp; w = jnp.ones((500, 500))",
        "float(jax.jit(lambda w: (w @ w).max())(w))",
    ),
    library(
        "tokenizers",
        """
        import tokenizers
        words = {'type': 'WordLevel', 'vocab': {'a': 0, 'b': 1}, 'unk_token': 'a'}
        import json; open('t.json', 'w').write(json.dumps({'version': '1.0', 'model': words}))
        tokenizer = tokenizers.Tokenizer.from_file('t.json').compile()
        """,
        "[list(one.ids) for one in tokenizer.encode_batch(['a', 'b'] * 5000)][:4]",
    ),
    library(
        "onnxruntime",
        """
        import numpy as np, onnxruntime as ort, onnxruntime.datasets as examples
        options = ort.SessionOptions(); options.intra_op_num_threads = 4
        path = examples.get_example('sigmoid.onnx')
        """,
        # Replacing the model waits for the old one's threads to end.
        "(model := ort.InferenceSession(path, options))"
        ".run(None, {'x': np.zeros((3, 4, 5), 'f')})[0].sum().item()",
    ),
    library(
        "blosc2",
        "import blosc2; blosc2.set_nthreads(4); data = bytes(range(256)) * 40000",
        "blosc2.decompress(blosc2.compress(data)) == data",
    ),
    library(
        "grpc",
        """
        import grpc, tempfile
        from concurrent.futures import ThreadPoolExecutor
        def echo():
            methods = {'echo': grpc.unary_unary_rpc_method_handler(lambda text, _: text)}
            handler = grpc.method_handlers_generic_handler('test', methods)
            server = grpc.server(ThreadPoolExecutor(1), [handler])
            server.add_insecure_port(address := f'unix:{tempfile.mkdtemp()}/s')
            server.start()
            with grpc.insecure_channel(address) as channel:
                answer = channel.unary_unary('/test/echo')(b'hello')
            server.stop(0).wait()
            return answer
        idle = grpc.insecure_channel('unix:unused')
        """,
        "echo()",
    ),
]


@pytest.mark.parametrize(("setup", "work"), LIBRARIES)
def test_a_library_works_in_a_fork_and_after_rollbacks(session, setup, work):
    value(session, f"{setup}\nNone")
    expected = value(session, work)
    assert expected
    for _ in range(2):
        assert value(session, f"%%sandbox try\n{work}") == expected
        assert value(session, work) == expected
        roll_back(session, work)
        assert value(session, work) == expected


LOST = {
    "ProcessPoolExecutor": (
        "from concurrent.futures import ProcessPoolExecutor; pool = ProcessPoolExecutor(1)",
        "pool.submit(abs, -1).result()",
    ),
    "multiprocessing": ("import multiprocessing as m; pool = m.Pool(1)", "pool.apply(abs, [-1])"),
    "ZMQError": (
        "import zmq; context = zmq.Context(); a, b = (context.socket(zmq.PAIR) for _ in 'ab')\n"
        "a.bind('inproc://pair'); b.connect('inproc://pair')",
        "a.send(b'1'); int(b.recv())",
    ),
}


@pytest.mark.parametrize("name", LOST)
def test_what_a_copy_cannot_keep_fails_by_name_and_can_be_made_again(session, name):
    setup, work = LOST[name]
    assert value(session, f"{setup}\n{work}") == 1
    error = session.run(f"%%sandbox try\n{work}").error
    assert name in error.ename + error.evalue
    assert value(session, work) == 1
    roll_back(session)
    error = session.run(work).error
    assert name in error.ename + error.evalue
    assert value(session, f"{setup}\n{work}") == 1


def test_a_copy_starts_a_fork_server_of_its_own(session):
    """It is multiprocessing's default from Python 3.14."""
    work = "with m.get_context('forkserver').Pool(1) as pool: n = pool.apply(abs, [-1])\nn"
    assert value(session, f"import multiprocessing as m\n{work}") == 1
    forked = session.run(f"%%sandbox try\n{work}")
    assert (forked.value, forked.stderr) == (1, "")
    assert value(session, work) == 1


CLOSED_AT_A_FORK = """
import socket
one, other = (end.detach() for end in socket.socketpair())
doomed = [*os.pipe(), one, socket.socket(socket.AF_UNIX).detach(), os.open('a', os.O_CREAT)]
os.register_at_fork(after_in_child=lambda: [os.close(doomed.pop()) for _ in list(doomed)])
"""


def test_a_hook_may_close_descriptors_in_a_copy(session):
    value(session, CLOSED_AT_A_FORK)
    assert value(session, "%%sandbox try\ndoomed, os.read(other, 1)") == ([], b"")
    assert value(session, "len(doomed)") == 5


NATIVE_THREAD = """
import ctypes, signal
libc, thread, lock = ctypes.CDLL(None), ctypes.c_ulong(), ctypes.create_string_buffer(64)
libc.{init}(lock, 0, 0); {hold}
before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
libc.pthread_create(ctypes.byref(thread), None, libc.{wait}, lock)
signal.pthread_sigmask(signal.SIG_SETMASK, before)
libc.pthread_setname_np(thread, b'unknown-pool')
"""
WAITING = NATIVE_THREAD.format(init="sem_init", hold="", wait="sem_wait")
SPINNING = NATIVE_THREAD.format(
    init="pthread_spin_init", hold="libc.pthread_spin_lock(lock)", wait="pthread_spin_lock"
)


def test_an_unknown_thread_that_blocks_signals_is_copied(session):
    session.run(WAITING)
    finish = "libc.sem_post(lock), libc.pthread_join(thread, None), libc.sem_trywait(lock)"
    assert value(session, f"%%sandbox try\n{finish}") == (0, 0, -1)
    roll_back(session, finish)
    assert value(session, finish) == (0, 0, -1)


def test_a_thread_that_never_rests_is_named_and_no_variable_is_lost(session):
    session.run("from pysb_kernel.worker import native_threads; native_threads.IDLE_SECONDS = 0.2")
    session.run(SPINNING)
    error = session.run("%%sandbox try\n1").error
    assert "threads of unknown-pool are still at work" in error.evalue
    assert value(session, "libc.pthread_spin_unlock(lock); libc.pthread_join(thread, None)") == 0
    assert value(session, "%%sandbox try\n1") == 1


def test_on_another_processor_a_copy_that_would_hang_is_refused_by_name(session):
    session.run("from pysb_kernel.worker import machine_code; machine_code.IS_SUPPORTED = False")
    assert session.run(f"{POINTS}import pandas, pyarrow; x @ x.T").ok
    assert value(session, "%%sandbox try\n(x @ x.T).shape") == (3000, 3000)
    session.run("import duckdb; db = duckdb.connect(config={'threads': 2})")
    assert "duckdb" in session.run("%%sandbox try\n1").error.evalue


def test_a_copy_is_made_while_a_thread_of_the_cells_uses_the_pool(session):
    start = """
        import polars as pl
        frame, stop = pl.DataFrame({'a': [1, 2] * 50000}), threading.Event()
        def count(): return frame.group_by('a').len().height
        def keep_counting():
            while not stop.is_set(): count()
        thread = threading.Thread(target=keep_counting); thread.start()
    """
    run(session, start)
    for _ in range(10):
        assert value(session, "%%sandbox try\ncount()") == 2
    assert value(session, "stop.set(); thread.join(); count()") == 2


def test_timers_and_the_loops_signal_handlers_go_on_after_a_rollback(session):
    start = """
        import asyncio, signal
        rang = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, rang.set)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    """
    run(session, start)
    roll_back(session)
    assert value(session, "rang.clear(); await asyncio.wait_for(rang.wait(), 30)")
