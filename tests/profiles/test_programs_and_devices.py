"""`exec` and `devices`, from the file's text to what a person is told."""

import pytest

from pysb_kernel.policy import devices
from pysb_kernel.policy.containment import breach, meet, within
from pysb_kernel.policy.errors import RuleRefused, SelectionRefused
from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.conversion import to_yaml
from pysb_kernel.profiles.description import review, rules_of
from tests.support.policy import FOLDER, allows, catalogue_of, one_profile, problems_of, profile_of

LINES = "exec=bin\nexec=DENY:curl\nexec=DENY: /opt/x\ndevices=GPU\ndevices=/dev/ttyUSB7\n"


def test_both_formats_give_the_same_rules_and_they_survive_storing():
    lines = catalogue_of(LINES, ".py-sandboxes")
    profile = lines.profile(lines.default)
    assert [rule for rule in rules_of(profile) if not rule.startswith("python-")] == [
        *(f"exec={FOLDER}/bin", "exec=DENY:/opt/x", "exec=DENY:curl"),
        *("devices=/dev/ttyUSB7", "devices=gpu"),
    ]
    assert catalogue_of(to_yaml(lines)).profile(lines.default) == profile
    assert Profile.from_json(profile.to_json()) == profile


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"exec": "deny:curl"}, "DENY: in capitals"),
        ({"exec": "DENY:"}, "path is empty"),
        ({"exec": "DENY:curl, wget"}, "one program"),
        ({"exec": "bin/*"}, "no glob"),
        *(({"devices": text}, "Write gpu") for text in ("cuda", "/dev", "/dev/../etc", "dev/sda")),
        ({"devices": "/dev/shm/link"}, "Write gpu"),
        ({"devices": "/dev/nvidia*"}, "Write gpu"),
    ],
)
def test_a_wrong_value_is_named_with_its_fix(keys, words):
    (problem,) = problems_of(one_profile(keys))
    assert words in problem.message


def test_exec_opens_reading_but_never_narrows_or_beats_ignore():
    profile = profile_of(extends="workspace", exec=["bin", "/opt/tool", "/opt/k"], ignore="/opt/k")
    assert allows(profile, "write", f"{FOLDER}/bin/run")
    assert allows(profile, "read", "/opt/tool/lib/a.so")
    assert not allows(profile, "write", "/opt/tool/a")
    assert not allows(profile, "read", "/opt/k")


@pytest.mark.parametrize(
    ("narrow", "wide", "beyond"),
    [
        ({}, {"exec": "."}, f"run {FOLDER}"),
        ({"exec": "bin"}, {"exec": "."}, f"run {FOLDER}"),
        ({"exec": "DENY:curl"}, {}, "run curl"),
        ({"exec": "DENY:/opt"}, {"exec": "DENY:/opt/a"}, "run /opt"),
        ({}, {"devices": "gpu"}, "use the GPU"),
        ({"devices": "/dev/nvidia0"}, {"devices": "gpu"}, "use the GPU"),
        ({"devices": "/dev/snd/timer"}, {"devices": "/dev/snd"}, "use the device /dev/snd"),
    ],
)
def test_containment_and_cutting(narrow, wide, beyond):
    inner, outer = (profile_of(extends="notebook", **keys) for keys in (narrow, wide))
    assert within(inner, outer)
    assert breach(outer, inner) == beyond
    assert within(meet(outer, inner), inner) and within(inner, meet(outer, inner))


def test_the_ceiling_and_a_ban_hold_against_accepting(project):
    project.set_ceiling(extends="notebook", exec=["bin", "DENY:curl"])
    resolver = project.trusted(one_profile({"extends": "notebook", "exec": ".", "devices": "gpu"}))
    profile = resolver.default()
    assert (profile.programs.allow, profile.devices) == ({f"{project.folder}/bin"}, set())
    for rule, words in (("exec=x", "ceiling"), ("devices=gpu", "ceiling"), ("exec=curl", "DENY")):
        with pytest.raises(RuleRefused, match=words):
            resolver.widen(profile, [rule])


@pytest.mark.parametrize("keys", [{"exec": "bin"}, {"devices": "gpu"}, {"devices": "/dev/ttyS0"}])
def test_a_pin_holds_against_selecting_and_accepting(project, keys):
    resolver = project.trusted(one_profile({"extends": "notebook", **keys}), pin="notebook")
    with pytest.raises(SelectionRefused) as denied:
        resolver.select("p", accepted=True)
    assert denied.value.refusal.rule is None
    with pytest.raises(RuleRefused, match="PYSB_CEILING"):
        resolver.grant("notebook", *(f"{key}={value}" for key, value in keys.items()))


def test_no_profile_lifts_the_ban_of_a_pinned_one(project):
    text = "profiles: {p: {extends: notebook, exec: ['DENY:curl']}, q: {extends: notebook}}"
    with pytest.raises(SelectionRefused, match="curl"):
        project.trusted(text, pin="p").select("q", accepted=True)


def test_exec_opens_no_dotfile_or_ignored_file_below_its_folder():
    profile = profile_of(extends="notebook", exec=[".", "/opt/tool"], ignore="*.key")
    assert allows(profile, "read", "/opt/tool/a")
    for closed in (f"{FOLDER}/.env", "/opt/tool/.netrc", "/opt/tool/a.key"):
        assert not allows(profile, "read", closed)


def test_an_untrusted_file_can_only_close_programs(project):
    project.write(one_profile({"extends": "notebook", "exec": [".", "DENY:dd"], "devices": "gpu"}))
    profile = project.resolver().default()
    assert not (profile.programs.allow or profile.devices) and profile.programs.deny == {"dd"}


@pytest.mark.parametrize("name", ["sandbox.yaml", ".py-sandboxes"])
def test_a_saved_program_does_not_narrow_a_folder_that_is_made_writable_later(project, name):
    resolver = project.trusted("version: 1\n" if "yaml" in name else "expose-ro=.\n", name)
    tool = project.outside / "tool"
    for rule in (f"exec={tool}", "devices=gpu", f"expose-rw={project.outside}"):
        resolver.save(resolver.default().name, [rule])
        resolver.refresh()
    profile = project.resolver().default()
    assert profile.programs.covers(str(tool)) and profile.devices == {"gpu"}
    assert allows(profile, "write", tool)


def test_the_review_rates_each_rule():
    keys = {"exec": ["bin", "~", "~/.local/bin", "DENY:curl"], "devices": ["gpu", "/dev/video0"]}
    rated = review(catalogue_of(one_profile({"extends": "notebook", **keys})), None)
    risks = {rule["rule"].partition(" (")[0]: rule["risk"] for rule in rated}
    assert risks.items() >= {
        (f"exec={FOLDER}/bin", "low"),
        ("exec=/nowhere/home", "high"),
        ("exec=/nowhere/home/.local/bin", "medium"),
        ("exec=DENY:curl", "low"),
        ("devices=gpu", "medium"),
        ("devices=/dev/video0", "high"),
    }


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("run ls", 0, "lets a cell run"),
        ("run bin/a", 0, "exec={}/bin "),
        ("run ./b", 1, "add exec: {}/b"),
        ("run cat", 1, "exec=DENY:cat"),
        ("device /dev/nvidia0", 0, "devices=gpu"),
        ("device /dev/video0", 1, "add devices: /dev/video0"),
    ],
)
def test_explain(project, capsys, words, status, said):
    keys = {"extends": "notebook", "exec": ["bin", "DENY:cat"], "devices": "gpu"}
    project.trusted(one_profile(keys))
    code, out, _ = project.command(capsys, "explain", *words.split())
    assert code == status and said.format(project.folder) in out


@pytest.mark.parametrize(
    ("path", "is_opened"),
    [
        *((f"/dev/{name}", True) for name in ("nvidia12", "nvidiactl", "nvidia-uvm", "kfd")),
        ("/dev/dri/renderD128", True),
        ("/dev/nvidia-caps/nvidia-cap21", True),
        ("/proc/driver/nvidia/params", True),
        ("/sys/devices/virtual/kfd/kfd/topology/nodes/1/properties", True),
        ("/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0/numa_node", True),
        *((f"/dev/{name}", False) for name in ("dri/card0", "nvidia-modeset", "nvidia-uvm-tools")),
        ("/dev/nvidia-caps/nvidia-cap1", False),
        ("/proc/driver/nvidia/suspend", False),
        ("/sys/devices/pci0000:00/0000:00:01.0/resource0", False),
        ("/sys/devices/virtual/kfd/kfd/proc/12", False),
    ],
)
def test_gpu_opens_what_computing_needs_and_no_display_or_control(path, is_opened):
    assert (devices.covers({"gpu"}, path) or devices.gpu_needs(path)) == is_opened
