"""A hub on which students run code only in the sandbox, and only under the class's ceiling.

Keep this folder where students can read it but not change it, and add your own authenticator.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

c = get_config()  # noqa: F821

c.JupyterHub.bind_url = "http://127.0.0.1:8000"  # Put a proxy with TLS in front of it.

c.Spawner.cmd = [sys.executable, "-I", str(HERE / "student_server.py")]
c.Spawner.notebook_dir = "~/work"
c.Spawner.default_url = "/lab"
c.Spawner.disable_user_config = True
c.Spawner.environment = {
    "PYSB_CONFIG": str(HERE / "class.yaml"),
    "PYSB_PROFILE": "class",
    "PYSB_CEILING": str(HERE / "ceiling.yaml"),
    "PYTHONNOUSERSITE": "1",
}
