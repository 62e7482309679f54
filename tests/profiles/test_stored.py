"""A profile file of the first release means what it meant then."""

import json
from pathlib import Path

from tests.support.policy import catalogue_of

STORED = Path(__file__).with_name("stored")


def test_a_file_of_version_1_gives_the_profiles_that_the_first_release_made_of_it():
    text = (STORED / "version-1.yaml").read_text()
    catalogue = catalogue_of(text, environ={"MYAPP_A": "a", "KEY": "k"})
    for name, then in json.loads((STORED / "version-1.json").read_text()).items():
        now = json.loads(json.dumps(catalogue.profile(name).to_json()))
        assert {key: now[key] for key in then} == then
