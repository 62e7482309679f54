"""Sessions over a project, and a look at their processes."""

import textwrap

import psutil

from pysb_kernel import Session
from tests.support.kernels import alive


def session_in(project, **options):
    return Session(config=project.config, cwd=project.folder, **options)


def run(session, code, **options):
    return session.run(textwrap.dedent(code).lstrip("\n"), **options)


def value(session, code, **options):
    result = run(session, code, **options)
    assert result.ok, result.error
    return result.value


def programs_named(name):
    """This test process's live descendants that run the named program."""
    return [p for p in alive(psutil.Process().children(recursive=True)) if _name(p) == name]


def _name(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None
