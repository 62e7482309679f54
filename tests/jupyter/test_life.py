"""The kernel's start and end, its transports, and what it does when things are wrong."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import zmq
from jupyter_client import BlockingKernelClient

from pysb_kernel.cli import main
from pysb_kernel.cli.install import kernel_spec
from tests.support.kernels import alive, kernel_in, make_project, wait_until

DAEMON = "import subprocess\nsubprocess.run('setsid sleep 600 >/dev/null 2>&1 &', shell=True)"


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


def family_with_a_daemon(kernel):
    assert kernel.run(DAEMON).ok
    wait_until(lambda: "sleep" in [p.name() for p in kernel.process.children(recursive=True)])
    return [kernel.process, *kernel.process.children(recursive=True)]


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
@pytest.mark.parametrize("encryption", ["disabled", "required"])
def test_each_transport_works_with_and_without_curve(
    project, tmp_path_factory, transport, encryption
):
    ip = {"ip": str(tmp_path_factory.mktemp("s") / "k")} if transport == "ipc" else {}
    options = {"transport": transport, "transport_encryption": encryption, **ip}
    with kernel_in(project.folder, **options) as kernel:
        assert kernel.run("6 * 7").result == "42"
        with kernel.manager.connect_hb() as heart:
            heart.send(b"beat")
            assert heart.poll(30_000) and heart.recv() == b"beat"
        with zmq.Context() as context, context.socket(zmq.SUB) as keyless:
            keyless.linger = 0
            keyless.subscribe(b"")
            keyless.connect(kernel.manager._make_url("iopub"))
            is_open = encryption == "disabled"
            assert bool(keyless.poll(30_000 if is_open else 300)) == is_open


@pytest.mark.parametrize("ending", ["shutdown", "SIGKILL", "SIGTERM", "kill the group"])
def test_no_process_outlives_the_host(project, ending):
    with kernel_in(project.folder) as kernel:
        family = family_with_a_daemon(kernel)
        kernel.wait_for_text(kernel.start("print('go', flush=True)\nwhile True: pass"), "go")
        if ending == "shutdown":
            kernel.client.shutdown()
        elif ending == "kill the group":
            os.killpg(kernel.process.pid, signal.SIGKILL)
        else:
            kernel.process.send_signal(getattr(signal, ending))
        wait_until(lambda: not alive(family), "every process to end")


def test_a_restart_gives_a_new_worker_and_flushes_open_files(project):
    with kernel_in(project.folder, env={"PYSB_PROFILE": "workspace"}) as kernel:
        family = family_with_a_daemon(kernel)
        kernel.run("x = open('unclosed.txt', 'w'); x.write('kept')")
        kernel.manager.restart_kernel()
        kernel.client.wait_for_ready(timeout=60)
        assert kernel.run("x").content["ename"] == "NameError"
        assert not alive(family)
    assert (project.folder / "unclosed.txt").read_text() == "kept"


def test_the_kernel_ends_with_the_program_that_launched_it(project):
    launcher = (
        "import sys; from jupyter_client.manager import start_new_kernel\n"
        "manager, _ = start_new_kernel(kernel_name='pysb'); print('up', flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", launcher], cwd=project.folder, **pipes) as parent:
        assert parent.stdout.readline() == b"up\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert family
    wait_until(lambda: not alive(family), "every process to end")


def test_the_host_imports_nothing_from_the_folder_and_holds_no_ipython(project):
    for name in ("traitlets", "yaml", "zmq", "json", "sitecustomize", "pysb_kernel"):
        (project.folder / f"{name}.py").write_text(f"open({str(project.outside)!r} + '/ran', 'w')")
    with kernel_in(project.folder, project.config) as kernel:
        assert kernel.run("1").ok
    assert not (project.outside / "ran").exists()
    modules = "import sys, pysb_kernel.jupyter.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", modules], text=True).split()
    assert not {"IPython", "ipykernel", "cloudpickle", "pysb_kernel.worker"} & set(loaded)
    assert not {"importlib.metadata", "jupyter_client"} & set(loaded)  # Each takes megabytes.


def test_the_worker_has_neither_the_connection_file_nor_the_hosts_environment(project):
    connection = project.folder / "connection.json"
    env = {"HOST_TOKEN": "hunter2"}
    with kernel_in(project.folder, env=env, connection_file=str(connection)) as kernel:
        ran = kernel.run("open('connection.json')")
        assert (ran.content["ename"], ran.denials[0]["rule"]) == ("PermissionError", None)
        assert kernel.run("b'hunter2' in open('/proc/self/environ', 'rb').read()").result == "False"


def test_an_invalid_profile_file_runs_no_cell_until_it_is_mended(project):
    project.configure("profiles:\n  notebook:\n    expose-r0: [data]\n")
    with kernel_in(project.folder, project.config) as kernel:
        for _ in range(2):
            ran = kernel.run("print('ran')")
            assert f"{project.config}:4" in ran.content["evalue"]
            assert "expose-ro" in ran.of("error")[0]["evalue"]
            assert ran.text() == ""
        assert kernel.request("complete_request", code="pri", cursor_pos=3)["matches"] == []
        project.configure("profiles: {}\n")
        assert kernel.run("x = 5").ok
        project.configure("profiles: [\n")
        assert not kernel.run("x = 6").ok
        project.configure("profiles: {}\n")
        assert kernel.run("x").result == "5"


def test_a_system_that_cannot_confine_runs_nothing(project):
    pretend = project.outside / "sitecustomize.py"
    pretend.write_text("import jupyter_client, sys\nsys.platform = 'darwin'\n")
    with kernel_in(project.folder, env={"PYTHONPATH": str(project.outside)}) as kernel:
        ran = kernel.run("print('ran')")
    assert (ran.content["ename"], ran.text()) == ("ProviderError", "")
    assert "Linux" in ran.content["evalue"]


def test_on_windows_the_import_names_the_way_out():
    code = "import sys; sys.platform = 'win32'; import pysb_kernel"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 1 and "WSL 2" in ran.stderr


def test_the_font_cache_lasts_to_the_next_start_and_the_real_home_is_untouched(project):
    home = project.outside / "home"
    home.mkdir()
    draw = """
        import glob, io, os, matplotlib, matplotlib.pyplot as plt
        png = io.BytesIO(); plt.plot([1]); plt.savefig(png); plt.close()
        assert png.getvalue().startswith(b'\\x89PNG')
        [os.stat(p).st_mtime_ns for p in glob.glob(matplotlib.get_cachedir() + '/fontlist*')][0]
    """
    built = []
    for _ in range(2):
        with kernel_in(project.folder, env={"HOME": str(home)}) as kernel:
            ran = kernel.run(draw)
            assert ran.denials == []
            built.append(ran.result)
    assert built[0] == built[1]
    assert list(home.iterdir()) == []


def test_install_names_this_interpreter(project, tmp_path):
    words = ["install", "--prefix", str(tmp_path), "--name", "mine", "--profile", "workspace"]
    assert main(words) == 0
    spec = json.loads((tmp_path / "share/jupyter/kernels/mine/kernel.json").read_text())
    assert spec == kernel_spec(sys.executable) | {"env": {"PYSB_PROFILE": "workspace"}}
    shipped = Path(__file__).parents[2] / "kernelspec/pysb/kernel.json"
    assert json.loads(shipped.read_text()) == kernel_spec("python")


def test_started_by_hand_the_kernel_writes_its_connection_file_and_removes_it(project):
    command = [sys.executable, "-P", "-m", "pysb_kernel.jupyter"]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True) as host:
        file = host.stdout.readline().split()[-1]
        client = BlockingKernelClient()
        client.load_connection_file(file)
        client.start_channels()
        try:
            reply = client.execute(f"open({file!r})", reply=True, timeout=60)
        finally:
            client.stop_channels()
            host.terminate()
    assert reply["content"]["ename"] == "PermissionError"
    assert not os.path.exists(file)
