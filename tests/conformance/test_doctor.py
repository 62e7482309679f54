"""`pysb-kernel doctor`, and the manual's table, against real probes."""

import json

import pytest

from pysb_kernel.cli import examination, main
from pysb_kernel.cli.examination import PROBES, Probe
from tests.support.conformance import EVERY_PROVIDER, environment_for
from tests.support.users import REPOSITORY

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.


def column_in_the_manual(provider):
    page = (REPOSITORY / "docs/providers.md").read_text()
    table = page.partition("## What each one enforces and hides")[2].partition("\n## ")[0]
    lines = [line for line in table.splitlines() if line.startswith("| ")]
    heading, *rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: {"yes": True, "no": False}[row[heading.index(provider)]] for row in rows}


def test_the_probes_find_what_the_manual_says(provider, monkeypatch, capsys):
    environ = environment_for(provider)
    monkeypatch.setenv("PYSB_QEMU_ACCELERATOR", environ["PYSB_QEMU_ACCELERATOR"])
    status = main(["doctor", "--json", "--provider", name := environ["PYSB_PROVIDER"]])
    finding = json.loads(capsys.readouterr().out)["providers"][name]
    assert (status, finding["ok"], finding["problems"]) == (0, True, [])
    if name in EVERY_PROVIDER:
        found = {probe.claim: finding["holds"][probe.key] for probe in PROBES}
        assert found == column_in_the_manual(name)


def test_a_missing_launcher_is_named_with_its_package(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor", "--provider", "bwrap", "--provider", "firejail"]) == 1
    printed = capsys.readouterr().out
    assert '"auto" gives landlock.' in printed
    assert "Install the package bubblewrap." in printed
    assert "Install the package firejail." in printed


def test_a_required_probe_that_fails_makes_a_provider_unsound():
    failing = Probe("reads", "", lambda trial: trial.is_denied("True", "no rule"))
    finding = examination.examine("landlock", print, probes=(failing,))
    assert (finding.ran, finding.holds, finding.is_sound) == ("landlock", {"reads": False}, False)
