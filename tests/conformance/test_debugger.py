"""The debugger and subshells need nothing of a provider, and open nothing that it has closed."""

import pytest

from tests.support.conformance import environment_for
from tests.support.debugging import Debugger, Subshell
from tests.support.kernels import kernel_in, make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.


def test_a_paused_cell_is_as_confined_as_a_running_one(tmp_path, provider):
    project = make_project(tmp_path, "profiles: {closed: {}}")
    (project.folder / "data.txt").write_text("data")
    opens = f"libc.open({bytes(project.folder / 'data.txt')!r}, 0) >= 0"
    with kernel_in(project.folder, project.config, env=environment_for(provider)) as kernel:
        debugger, subshell = Debugger(kernel).attach(), Subshell(kernel)
        assert kernel.run("import ctypes; libc = ctypes.CDLL(None)").ok
        for profile, is_open in (("closed", "False"), ("notebook", "True")):
            cell = debugger.start(f"%%sandbox {profile}\nhere = {profile!r}\nhere", 3)
            frame = debugger.stop()
            assert debugger.variables(frame)["here"] == repr(profile)
            assert debugger.evaluate(frame, opens)["body"]["result"] == is_open
            assert subshell.run(opens).result == is_open
            assert debugger.resume(cell).result == repr(profile)
