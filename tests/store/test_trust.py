import json
import shutil
from pathlib import Path

import pytest

from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.store.trust import Approval, TrustRecord
from tests.support.policy import FOLDER, allows, catalogue_of, one_profile

STORED = Path(__file__).parent / "stored"


def is_trusted(resolver):
    resolver.refresh()
    return resolver.describe()["trusted"]


def test_trusting_an_edited_file_again_takes_effect_in_a_running_kernel(project):
    running = project.trusted(one_profile({"expose_ro": "/d"}))
    assert allows(running.default(), "read", "/d")
    project.write(one_profile({"expose_ro": "/e"}))
    assert not is_trusted(running)
    assert "has changed" in running.warnings[0]
    assert not allows(running.default(), "read", "/e")
    project.resolver().trust()
    assert running.refresh()
    assert allows(running.default(), "read", "/e")


@pytest.mark.parametrize("name", ["more", "absent"])
def test_trust_binds_the_includes(project, name):
    project.write("expose-ro=/d", "more")
    running = project.trusted('include "more"\ninclude "absent"', ".py-sandboxes")
    assert is_trusted(running)
    project.write("expose-ro=/e", name)
    assert not is_trusted(running)


def test_trust_binds_where_an_exposed_path_leads(project):
    link = project.folder / "data"
    link.symlink_to(project.outside)
    running = project.trusted(one_profile({"expose_ro": "data"}))
    assert allows(running.default(), "list", project.outside)
    link.unlink()
    link.symlink_to(project.home)
    assert not is_trusted(project.resolver())
    running.refresh()
    assert not allows(running.default(), "list", project.home)


def test_trust_does_not_travel_with_a_copy_or_a_link(project):
    project.trusted(one_profile({"expose_ro": "/d"}))
    shutil.copy(project.folder / "sandbox.yaml", project.outside)
    (project.home / "sandbox.yaml").symlink_to(project.folder / "sandbox.yaml")
    assert not is_trusted(ProfileResolver(project.outside, project.environ))
    with pytest.raises(ProfileError, match="pysb-kernel trust"):
        ProfileResolver(project.home, project.environ).refresh()


def test_only_the_file_that_was_shown_can_be_trusted(project):
    project.write(one_profile({"expose_ro": "/d"}))
    resolver = project.resolver()
    shown = resolver.describe()["digest"]
    project.write(one_profile({"expose_ro": "/"}))
    with pytest.raises(RuleRefused, match="changed since it was shown"):
        resolver.trust(shown)
    assert not is_trusted(resolver)
    resolver.trust(resolver.describe()["digest"])
    assert is_trusted(resolver)


@pytest.mark.parametrize(
    "damage", [{"version": 2}, {"approvals": 5}, {"approvals": [{"a": 1}]}, None]
)
def test_a_record_that_cannot_be_understood_trusts_nothing(project, damage):
    project.trusted("")
    (record,) = project.home.glob(".local/state/pysb-kernel/trust/*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | damage) if damage else "{")
    assert not is_trusted(project.resolver())


def test_a_record_of_version_1_is_still_found_and_honoured(tmp_path):
    shutil.copytree(STORED / "version-1", tmp_path / "pysb-kernel")
    catalogue = catalogue_of("profiles: {p: {expose-ro: [data]}}\n")
    (source,) = catalogue.document.sources.values()
    record = TrustRecord(source.path, FOLDER, {"XDG_STATE_HOME": str(tmp_path)})
    assert record.read() == [
        Approval(source.content_hash, catalogue.digest, {}),
        Approval("0" * 64, None, {"p": ["net=pypi.org:443"]}),
    ]
