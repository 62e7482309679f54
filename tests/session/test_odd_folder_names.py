"""A name that is not UTF-8, as an old archive or a Latin-1 share has them, is only a name."""

import os

from pysb_kernel.cli import main
from tests.support.kernels import kernel_in
from tests.support.person import Person, environment_of, make_home


def test_rules_trust_log_and_undo_work_below_a_folder_whose_name_is_not_utf8(tmp_path, monkeypatch):
    home, project = make_home(tmp_path / os.fsdecode(b"caf\xe9"))
    for name in ("shared", "more"):
        (home / name).mkdir()
        (home / name / "notes.txt").write_text("notes")
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    with kernel_in(project, env=environment_of(home)) as kernel:
        person = Person(kernel)

        # A path in the project is saved as a relative one, and the file is trusted.
        ran, _ = person.run("open('new.txt', 'w').write('new')", lambda q: person.allow(q, "saved"))
        assert ran.ok and person.request("describe")["untrusted"] is None
        assert "expose-rw:\n      - .\n" in (saved := (project / "sandbox.yaml").read_text())

        # A client has each such name with U+FFFD in it, and sends it back so.
        [change] = person.request("changes", step=1)["changes"]
        assert "+new" in person.request("diff", step=1, path=change["path"])["diff"]

        def try_to_save(question):
            said = person.request("accept", id=question["id"], scope="saved", choice=0)["message"]
            assert r'caf\udce9/home/shared" has a name that is not UTF-8' in said
            person.allow(question)

        assert person.run("open('../shared/notes.txt').read()", try_to_save)[0].result == "'notes'"
        assert (project / "sandbox.yaml").read_text() == saved
        [grant] = person.request("describe")["grants"]
        assert person.request("revoke", **grant)["op"] == "revoked"

        person.request("learn", on=True)
        assert kernel.run("open('../more/notes.txt').read()").ok
        rules = {one["profile"]: one["rules"] for one in person.request("describe")["proposals"]}
        answer = person.request("accept_proposals", rules=rules, chosen=rules, scope="session")
        assert answer["op"] == "proposals_accepted"
        assert kernel.run("open('../more/notes.txt').read()").ok

        [profile] = [p for p in person.request("describe")["profiles"] if p["name"] == "notebook"]
        [rule] = [one["rule"] for one in profile["rules"] if one.get("removable")]
        assert person.request("remove_rule", profile="notebook", rule=rule)["op"] == "rule_removed"
        events = {entry["event"] for entry in person.request("log")["entries"]}
        assert events >= {"denied", "accepted", "revoked", "removed"}

    assert main(["undo", "--files", str(project)]) == 0
    assert not (project / "new.txt").exists()
