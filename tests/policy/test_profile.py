from dataclasses import fields, replace

import pytest

from pysb_kernel.policy.containment import breach, meet
from pysb_kernel.policy.profile import KEYS, Limits, Profile

ORDERED = [key for key in KEYS.values() if key.beyond]


def test_each_setting_and_limit_has_a_key():
    settings = {key.field for key in KEYS.values() if key.part == "settings"}
    others = {"name", "files", "env", "net", "secrets", "language", "limits"}
    others |= {"programs", "devices", "asks_a_person"}
    assert {field.name for field in fields(Profile)} == settings | others
    limits = {key.field for key in KEYS.values() if key.part == "limits"}
    assert {field.name for field in fields(Limits)} == limits


@pytest.mark.parametrize("key", ORDERED, ids=lambda key: key.name)
def test_a_key_with_an_order_is_compared_cut_and_stored(key):
    low, *_, high = key.type.schema.get("enum", (1000, 2000))
    narrow, wide = (key.set_in(Profile("p"), value) for value in (low, high))
    assert key.name in breach(wide, narrow) and breach(narrow, wide) is None
    assert meet(wide, narrow) == meet(narrow, wide) == narrow
    assert Profile.from_json(narrow.to_json()) == narrow


def test_a_profile_that_was_stored_before_a_setting_existed_gets_its_default():
    stored = Profile("p", state="fork").to_json()
    del stored["outputs"]
    assert Profile.from_json(stored) == Profile("p", state="fork")


def test_a_changed_profile_does_not_keep_the_hash():
    profile = Profile("p")
    assert hash(profile) == hash(Profile("p")) != hash(replace(profile, state="fork"))
