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

# Both demand subshells, which would let cells overlap and so race the switch of profile.
LEFT_OUT = {"test_subshell", "test_kernel_info_request"}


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


def test_ipykernels_message_spec_tests_pass(tmp_path):
    tests = source_of("ipykernel", "7.4.0") / "tests"
    suite = tmp_path / "suite"
    suite.mkdir()
    (suite / "__init__.py").touch()
    for name in ("test_message_spec.py", "utils.py"):
        (suite / name).write_bytes((tests / name).read_bytes())
    # The suite starts the kernel named "python". One of its tests expects set_next_input.
    config = tmp_path / "profiles.yaml"
    config.write_text(
        "version: 1\ndefault: a\nprofiles: {a: {extends: notebook, outputs: trusted}}"
    )
    for name in ("python", "python3"):
        spec = tmp_path / "kernels" / name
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
    options = ["-q", "-rp", "-p", "no:cacheprovider"]
    options += [f"--deselect=suite/test_message_spec.py::{name}" for name in LEFT_OUT]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "suite"],
        cwd=tmp_path,
        env=os.environ | environ,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
    defined = re.findall(r"^def (test_\w+)", (suite / "test_message_spec.py").read_text(), re.M)
    passed = re.findall(r"^PASSED \S+::(\w+)", ran.stdout, re.M)
    assert set(passed) == set(defined) - LEFT_OUT | {"test_ours"}
