import hashlib

import pytest

from pysb_kernel.profiles.source import decode


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_file_is_written_and_hashed_as_it_was_saved(mark, encoding):
    data = f"{mark}# é\r\n".encode(encoding)
    source = decode("sandbox.yaml", data)
    assert source.text == "# é\n" and source.encode() == data
    assert source.content_hash == hashlib.sha256(data).hexdigest()
