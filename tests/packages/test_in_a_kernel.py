"""A person at a real kernel, with no profile file."""

from tests.support.kernels import PATIENCE, kernel_in
from tests.support.network import Authority
from tests.support.packages import PASSWORD, logins_seen, package_index, wheel
from tests.support.person import Person, environment_of, make_home


def test_one_click_installs_over_tls_for_good_and_one_opens_all_of_a_cache(tmp_path):
    home, project = make_home(tmp_path)
    (corpora := home / "nltk_data/corpora").mkdir(parents=True)
    for name in "ab":
        (corpora / name).mkdir()
        (corpora / name / "words").write_text(name)
    authority = Authority(tmp_path)
    with package_index(tmp_path, authority.context()) as index:
        index.publish(*wheel("lasting"))
        environ = environment_of(home) | {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": f"https://ada:{PASSWORD}@{index.host}/simple",
            "PIP_CERT": str(authority.path),
            **dict.fromkeys(("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"), ""),
        }
        with kernel_in(project / "notebooks", env=environ) as kernel:
            ran, (question,) = (person := Person(kernel)).run("%pip install lasting")
            assert [choice["label"] for choice in question["choices"]] == ["Install"]
            assert "Successfully installed lasting-1.0" in ran.text(), ran.text()
            assert logins_seen(index) == {f"ada:{PASSWORD}"}
            undone = person.request("undo")
            assert "The install of lasting is not taken back." in undone.get("lost", ()), undone

            kernel.manager.restart_kernel()
            kernel.client.wait_for_ready(timeout=PATIENCE)
            person = Person(kernel)
            ran, asked = person.run("import lasting; lasting.VERSION")
            assert (ran.result, asked) == ("'1.0'", [])

            code = "import os\n[open(os.path.expanduser(f'~/nltk_data/corpora/{n}/words')).read()"
            ran, (question,) = person.run(f"{code} for n in 'ab']")
            assert ran.result == "['a', 'b']"
            assert question["choices"][0]["label"] == "Read your NLTK cache"
