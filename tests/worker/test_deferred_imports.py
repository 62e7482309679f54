"""What the worker starts without is whole once a cell wants it."""

from pysb_kernel import Session


def test_the_deferred_packages_are_not_loaded_and_then_work(tmp_path):
    with Session(cwd=tmp_path) as session:
        loaded = "import sys; {'jupyter_client.manager', 'dateutil.parser'} & set(sys.modules)"
        assert session.run(loaded).unwrap() == set()
        code = """
from jupyter_client.jsonutil import parse_date
from jupyter_client import KernelManager, write_connection_file
import dateutil.parser, dateutil.tz
(parse_date('2020-01-05T10:00:00Z').day, dateutil.parser.parse('Jan 6 2020').day,
 isinstance(dateutil.tz.tzlocal(), dateutil.tz.tzlocal), write_connection_file.__module__)"""
        assert session.run(code).unwrap() == (5, 6, True, "jupyter_client.connect")
