import pytest
from hypothesis import given
from hypothesis import strategies as st

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.profile import Limits, Profile
from pysb_kernel.session.selector import Selector, SelectorError, parse

READ = {
    "%%sandbox a\nx": Selector("x", "a", (), (), 1),
    "%%sandbox a\r\nx": Selector("x", "a", (), (), 1),
    "\n  %%sandbox a\n\nx": Selector("\nx", "a", (), (), 3),
    "\ufeff%%sandbox\ta # why\nx": Selector("x", "a", (), (), 1),
    "%%sandbox a in=x, y out=z": Selector("", "a", ("x", "y"), ("z",), 1),
    "%%sandbox a out=ﬁle,file": Selector("", "a", (), ("file",), 1),
    "%%sandbox timeout=2m\nx": Selector("x", None, (), (), 1, (("eval-timeout", 120),)),
    "%%sandbox a memory=1GB in=x": Selector("", "a", ("x",), (), 1, (("max-memory", 10**9),)),
    "%%sandboxed a\nx": Selector("%%sandboxed a\nx"),
    "# %%sandbox a\nx": Selector("# %%sandbox a\nx"),
}


@pytest.mark.parametrize("source", READ)
def test_the_first_line_is_read_as_people_type_it(source):
    assert parse(source) == READ[source]


@pytest.mark.parametrize(
    "line",
    [
        "",
        "in=a",
        "a b",
        "a in=",
        "a in=1",
        "a in=class",
        "a in=x in=y",
        "a" * 5000,
        "timeout=",
        "timeout=0",
        "timeout=soon",
        "memory=-1",
        "timeout=1 in=x",
        "timeout=1 a",
    ],
)
def test_a_wrong_line_is_refused(line):
    with pytest.raises(SelectorError):
        parse(f"%%sandbox {line}\nx")


def test_a_cells_own_limit_only_narrows_and_keeps_the_variables_safe():
    profile = Profile("p", limits=Limits(memory=10**9))
    assert parse("%%sandbox memory=2GB").limit(profile) is profile
    limited = parse("%%sandbox memory=2GB timeout=5s").limit(profile)
    assert (limited.language.timeout, limited.limits, limited.checkpoint) == (
        5,
        profile.limits,
        True,
    )
    assert within(limited, profile)


@given(st.text(" \t\r\n,=#ainout%é\x0c\u2028"), st.text())
def test_any_line_is_read_or_refused_and_the_body_is_kept(line, body):
    source = f"%%sandbox {line}\n{body}"
    try:
        selector = parse(source)
    except SelectorError:
        return
    assert selector.name and source.endswith(selector.body) and selector.body.endswith(body)
    assert all(name.isidentifier() for name in selector.inputs + selector.outputs)
