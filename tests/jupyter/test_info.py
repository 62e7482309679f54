"""What the kernel says of itself."""

import IPython

from pysb_kernel.jupyter.info import kernel_info


def test_the_implementation_version_is_ipythons_whatever_the_folder_holds(tmp_path, monkeypatch):
    (tmp_path / "ipython-0.1.dist-info").mkdir()
    (tmp_path / "ipython-0.1.dist-info/METADATA").write_text("Name: ipython\nVersion: 0.1\n")
    monkeypatch.chdir(tmp_path)
    assert kernel_info()["implementation_version"] == IPython.__version__
