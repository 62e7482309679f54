"""VS Code interrupts a kernel by sending SIGINT to each of its descendants."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.conformance import environment_for
from tests.support.kernels import kernel_in, make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
profiles:
  careful: {extends: notebook, eval-timeout: 10m}
  apart: {state: private}
"""
SLEEP = """
import time
try:
    print("asleep", flush=True)
    time.sleep(600)
finally:
    time.sleep(0.5)
    print("tidied up")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, provider):
    project = make_project(tmp_path_factory.mktemp("interrupt"), PROFILES)
    with kernel_in(project.folder, project.config, env=environment_for(provider)) as kernel:
        for first_line in ("", "%%sandbox apart\n"):
            assert kernel.run(f"{first_line}x = 41").ok
        yield kernel


@pytest.mark.parametrize("kernel_too", [False, True])
@pytest.mark.parametrize("first_line", ["", "%%sandbox careful"])
def test_the_cell_is_interrupted_once_and_no_variable_is_lost(kernel, first_line, kernel_too):
    running = kernel.start(first_line + SLEEP)
    kernel.wait_for_text(running, "asleep")
    for process in kernel.process.children(recursive=True) + [kernel.process] * kernel_too:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGINT)
    ran = kernel.finish(running)
    assert ran.content["ename"] == "KeyboardInterrupt" and "tidied up" in ran.text()
    assert kernel.run("x").result == kernel.run("%%sandbox apart\nx").result == "41"
