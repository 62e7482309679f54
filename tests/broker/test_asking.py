"""A refused call is held until the host has answered."""

import signal

import pytest

from tests.support.confined import Box, profile


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("work")) as box:
        yield box


@pytest.fixture(autouse=True)
def secret(box, tmp_path):
    (tmp_path / "secret").write_text("hidden")
    box.use(profile())
    box.run(f"S = {str(tmp_path / 'secret')!r}")
    return tmp_path / "secret"


def hold(box, code):
    box.answer = box.loop.create_future()
    box.send(code)
    box.until(lambda: box.refusals)
    return box.answer


def test_yes_performs_that_one_call(box):
    hold(box, "open(S).read()").set_result(True)
    assert box.receive() == {"value": "hidden"}
    box.answer = False
    assert box.error("open(S)") == "EACCES"


def test_other_threads_are_served_while_one_is_held(box):
    answer = hold(box, "(held := threading.Thread(target=open, args=[S])).start()")
    box.receive()
    assert box.run("write(TMP + '/a'); held.is_alive()")
    answer.set_result(True)
    box.run("held.join()")


def test_yes_does_not_carry_over_to_a_file_that_takes_the_name(box, secret):
    answer = hold(box, "open(S).read()")
    other = secret.rename(secret.with_name("other"))
    secret.symlink_to(other)
    box.answer = False
    answer.set_result(True)
    assert box.receive()["error"] == "EACCES"
    assert box.shown() == [("read", str(secret)), ("read", str(other))]


def test_yes_cannot_open_what_no_rule_could(box, secret):
    box.answer = True
    assert box.error("write(os.path.dirname(S) + '/sandbox.yaml')") == "EACCES"


def test_a_cancelled_question_interrupts_the_call(box):
    hold(box, "call('openat', -100, S.encode(), 0)").cancel()
    assert box.receive()["error"] == "EINTR"


def test_an_interrupt_ends_the_wait_and_withdraws_the_question(box):
    answer = hold(box, "open(S)")
    box.confinement.send_signal(signal.SIGINT)
    assert box.receive()["error"] == "KeyboardInterrupt"
    box.until(answer.cancelled)


def test_a_signal_ends_the_wait_for_a_fifos_other_end(box):
    assert (
        box.error("""
        os.mkfifo(TMP + "/fifo")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        open(TMP + "/fifo", "w")
    """)
        == "KeyboardInterrupt"
    )
