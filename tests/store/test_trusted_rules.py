import shutil
from pathlib import Path

import pytest

from pysb_kernel.store.trust import Approval, TrustRecord
from pysb_kernel.store.trusted_rules import TrustedRule, read_rules

STORED = Path(__file__).parent / "stored/trusted-rules-1.json"


@pytest.fixture
def record(tmp_path):
    record = TrustRecord("/p/sandbox.yaml", "/p", {"HOME": str(tmp_path)})
    record.write([Approval("content", "d1", {})])
    shutil.copy(STORED, Path(record.path).with_suffix(".rules"))
    return record


def test_version_1_is_read_for_as_long_as_that_trust_stands(record):
    assert read_rules(record) == [
        TrustedRule("", "default=p", "low"),
        TrustedRule("p", "net=example.org", "medium"),
    ]
    record.write([Approval("content", "d2", {})])
    assert read_rules(record) is None


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2}', '{"version": 1, "digest": "d1", "rules": [1]}']
)
def test_a_damaged_or_later_list_counts_as_none(record, text):
    Path(record.path).with_suffix(".rules").write_text(text)
    assert read_rules(record) is None
