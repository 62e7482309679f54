"""`devices: [gpu]`, on a machine that is made to look as if it had one.

Each node is /dev/urandom under another name. That answers EINVAL to a request that it does not
know, and so shows that the request has reached it.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support.conformance import HELPERS
from tests.support.kernels import make_project

PROFILES = """
profiles:
  workspace: {extends: workspace, on-denial: fail}
  gpu: {on-denial: fail, extends: notebook, devices: [gpu]}
  asking: {extends: notebook, on-denial: ask}
  alone: {state: private, devices: [gpu]}
"""
NODES = ("nvidiactl", "nvidia0", "nvidia-uvm", "nvidia-modeset", "kfd")
STATE = "/sys/module/nvidia/initstate"
START_CUDA = f"""
def start_cuda():
    if native('open', {STATE!r}, 0) != 'ok' or not os.path.exists('/dev/nvidia0'):
        return 'no GPU'
    control, memory = (os.open(f'/dev/nvidia{{name}}', os.O_RDWR) for name in ('ctl', '-uvm'))
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(f'\\0cuda-uvmfd-1-{{time.time_ns()}}\\0'); server.listen()
    return [request(control, 0xC020462A), request(memory, 0x30000001)]
def request(fd, number):
    return native('ioctl', fd, ctypes.c_ulong(number), 0)
def start_rocm():
    fd = libc.open(b'/dev/kfd', os.O_RDWR)
    return fd >= 0 and request(fd, 0x80084B01)
"""
RUN = """
import json, sys
from pysb_kernel import Session
config, first, prelude, cells = json.loads(sys.argv[1])
asked = []
with Session(config, first, ask=lambda denial: asked.append(denial.rule) or "once") as session:
    for profile, code in cells:
        asked.clear()
        result = session.run(prelude + code, profile=profile)
        outcome = result.value if result.ok else str(result.error)
        print(json.dumps([outcome, asked + [one.rule or one.message for one in result.denials]]))
"""


@pytest.fixture(params=["landlock", "bwrap"])
def on_gpu_machine(tmp_path, request):
    project = make_project(tmp_path, PROFILES)
    machine = ["bwrap", "--dev-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/sys/module"]
    machine += ["--ro-bind", str(project.config), STATE]
    for name in NODES:
        machine += ["--dev-bind", "/dev/urandom", f"/dev/{name}"]

    def run(first, *cells):
        plan = json.dumps([str(project.config), first, HELPERS + START_CUDA, cells])
        environ = os.environ | {"PYSB_PROVIDER": request.param, "CUDA_VISIBLE_DEVICES": "1"}
        command = [*machine, sys.executable, "-c", RUN, plan]
        done = subprocess.run(command, cwd=project.folder, env=environ, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return [tuple(json.loads(line)) for line in done.stdout.splitlines()]

    return run


def test_cuda_meets_one_question_and_then_has_only_what_it_needs(on_gpu_machine):
    closed, asked, wrapped, display, late, visible, private = on_gpu_machine(
        "workspace",
        ("workspace", "start_cuda()"),
        ("asking", "start_cuda()"),
        ("gpu", "request(os.open('/dev/nvidia0', 0), 0xC01046D3)"),
        ("gpu", "native('open', '/dev/nvidia-modeset', 0)"),
        ("gpu", "start_rocm()"),
        ("gpu", "os.environ['CUDA_VISIBLE_DEVICES']"),
        ("alone", "start_cuda(), start_rocm()"),
    )
    assert closed == ("no GPU", ["devices=gpu"])
    assert asked == (["EINVAL", "EINVAL"], ["devices=gpu"])
    assert wrapped[0] == "ENOTTY" and "ioctl 0xc01046d3 on /dev/nvidia0" in wrapped[1][0]
    assert display == ("EACCES", ["devices=/dev/nvidia-modeset"])
    assert late[0] is False and "restart the kernel" in late[1][0]
    assert visible == ("1", [])
    assert private == ([["EINVAL", "EINVAL"], "EINVAL"], [])


def test_rocm_opens_its_node_by_itself_and_loses_it_under_a_narrower_profile(on_gpu_machine):
    direct = "request(libc.open(b'/dev/kfd', 0o2410400), 0x80084B01)"  # as imports open files
    assert on_gpu_machine(
        "gpu", ("gpu", "start_rocm()"), ("workspace", f"start_rocm(), {direct}")
    ) == [("EINVAL", []), ([False, "EACCES"], ["devices=gpu"])]
