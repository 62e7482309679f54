"""Jupyter's own protocol suites, run against this kernel."""

import json
import os
import re
import subprocess
import sys
from typing import ClassVar

import jupyter_kernel_test
import pytest

from pysb_kernel.cli.install import kernel_spec
from tests.support.sources import source_of

#: ipykernel's tests that this kernel does not pass, each with the reason.
LEFT_OUT = {
    # It wants a thread for each new subshell. Here that starts with the subshell's first cell,
    # because JupyterLab can make subshells for every notebook, and most never need one.
    "test_thread_counts",
}


@pytest.fixture(scope="module", autouse=True)
def in_an_empty_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("protocol"))
        yield


class TestKernel(jupyter_kernel_test.KernelTests):
    kernel_name = "pysb"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples: ClassVar = [{"text": "zi", "matches": {"zip"}}]
    complete_code_samples: ClassVar = ["1", "print('hello')", "def f(x):\n  return x*2\n\n\n"]
    incomplete_code_samples: ClassVar = ["print('''hello", "def f(x):\n  x*2"]
    invalid_code_samples: ClassVar = ["import = 7q"]
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('no')"
    code_execute_result: ClassVar = [
        {"code": "1+2+3", "result": "6"},
        {"code": "[n*n for n in range(1, 4)]", "result": "[1, 4, 9]"},
    ]
    code_display_data: ClassVar = [
        {
            "code": "from IPython.display import HTML; display(HTML('<b>a</b>'))",
            "mime": "text/html",
        },
        {"code": "from IPython.display import Math; display(Math('a'))", "mime": "text/latex"},
    ]
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestIopubWelcome(jupyter_kernel_test.IopubWelcomeTests):
    kernel_name = "pysb"
    support_iopub_welcome = True


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    [
        "test_message_spec.py",
        # These start a kernel for each test.
        pytest.param("test_debugger.py", marks=pytest.mark.slow),
        pytest.param("test_subshells.py", marks=pytest.mark.slow),
    ],
)
def test_ipykernels_own_tests_pass(tmp_path, name):
    tests = source_of("ipykernel", "7.4.0") / "tests"
    suite = tmp_path / "suite"
    suite.mkdir()
    (suite / "__init__.py").touch()
    for needed in (name, "test_message_spec.py", "utils.py"):
        (suite / needed).write_bytes((tests / needed).read_bytes())
    # Some ask whether pytest-cov is measuring.
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--cov')")
    # The suite starts the kernel named "python". One of its tests expects set_next_input.
    config = tmp_path / "profiles.yaml"
    config.write_text(
        "version: 1\ndefault: a\nprofiles: {a: {extends: notebook, outputs: trusted}}"
    )
    for kernel in ("python", "python3"):
        spec = tmp_path / "kernels" / kernel
        spec.mkdir(parents=True)
        (spec / "kernel.json").write_text(json.dumps(kernel_spec(sys.executable)))
    (suite / "test_which_kernel.py").write_text(
        "from .test_message_spec import validate_message\n"
        "from .utils import start_global_kernel\n"
        "def test_ours():\n"
        "    reply = start_global_kernel().kernel_info(reply=True)\n"
        "    validate_message(reply, 'kernel_info_reply')\n"
        "    assert reply['content']['implementation'] == 'pysb-ipython'\n"
    )
    environ = {"JUPYTER_PATH": str(tmp_path), "PYSB_CONFIG": str(config)}
    options = ["-q", "-rp", "-p", "no:cacheprovider", "-p", "no:pytest_cov", "--timeout=120"]
    options += [f"--deselect=suite/{name}::{test}" for test in LEFT_OUT]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"suite/{name}", "suite/test_which_kernel.py"],
        cwd=tmp_path,
        env=os.environ | environ,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
    defined = re.findall(r"^def (test_\w+)", (suite / name).read_text(), re.M)
    passed = re.findall(r"^PASSED \S+::(\w+)", ran.stdout, re.M)
    assert set(passed) == set(defined) - LEFT_OUT | {"test_ours"}
