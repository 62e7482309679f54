"""Finding what a machine is made from, and keeping its snapshot."""

import lzma
import os
from pathlib import Path

import pytest

from pysb_kernel import Session
from pysb_kernel.vm.supervisor.preparation import Recipe
from pysb_providers.errors import ProviderError
from pysb_providers.floor import Floor, plan_floor
from pysb_providers.qemu import hardware, snapshot
from pysb_providers.qemu.hardware import choose_hardware
from pysb_providers.qemu.parts import find_kernel

PATH = {"PATH": os.environ["PATH"]}


def install_kernel(root: Path, release: str, modules: str = "", built_in: str = "") -> Path:
    folder = root / "lib/modules" / release
    folder.mkdir(parents=True)
    (folder / "modules.dep").write_text(modules)
    (folder / "modules.builtin").write_text(built_in)
    (root / "boot").mkdir(exist_ok=True)
    (root / f"boot/vmlinuz-{release}").touch()
    return folder


@pytest.mark.parametrize(
    ("releases", "chosen"),
    [
        (["6.1.0-9-amd64", "6.1.0-10-amd64"], "6.1.0-10-amd64"),
        (["6.12.0-1-amd64", "6.1.0-9-cloud-amd64"], "6.1.0-9-cloud-amd64"),
        (["5.10.0-1-cloud-amd64", "6.1.0-9-amd64"], "6.1.0-9-amd64"),
    ],
)
def test_the_newest_cloud_kernel_is_preferred(tmp_path, releases, chosen):
    for release in releases:
        install_kernel(tmp_path, release)
    assert find_kernel(tmp_path).image == tmp_path / f"boot/vmlinuz-{chosen}"


def test_modules_come_unpacked_and_after_what_they_need(tmp_path):
    needs = "k/virtio_console.ko.xz: k/virtio-ring.ko k/virtio.ko\nk/fuse.ko:\nk/other.ko:\n"
    folder = install_kernel(tmp_path, "6.1.0", needs, "k/virtio_pci.ko\n") / "k"
    folder.mkdir()
    (folder / "virtio_console.ko.xz").write_bytes(lzma.compress(b"console"))
    for name in ("virtio-ring", "virtio", "fuse"):
        (folder / f"{name}.ko").write_text(name)
    images = [image for _, image in find_kernel(tmp_path).modules()]
    assert images == [b"virtio", b"virtio-ring", b"console", b"fuse"]


def test_a_missing_kernel_or_driver_names_the_package(tmp_path):
    with pytest.raises(ProviderError, match=r"found none.*apt install linux-image-cloud-amd64"):
        find_kernel(tmp_path)
    install_kernel(tmp_path, "6.1.0")
    with pytest.raises(ProviderError, match=r"no virtio_pci driver.*linux-image-cloud-amd64"):
        list(find_kernel(tmp_path).modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qemu.accelerator": "fast"}, "Give one of auto, kvm, emulate"),
        ({"qemu.accelerator": "kvm"}, "cannot open /nowhere/kvm.*Join the group kvm"),
        ({"qemu.memory": "lots"}, "'lots' for qemu.memory.*such as 2GiB"),
        ({"qemu.memory": "64MiB"}, "from 512MiB"),
        ({"qemu.memory": "2G,slots=4"}, "for qemu.memory"),
        ({"qemu.memory": "9" * 5000}, "for qemu.memory"),
        ({"qemu.cpus": "0"}, "from 1 to 64"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_machine_that_cannot_run_is_an_error_with_the_cure(monkeypatch, options, message):
    monkeypatch.setattr(hardware, "KVM_DEVICE", "/nowhere/kvm")
    with pytest.raises(ProviderError, match=message):
        choose_hardware(options, PATH)


def test_a_missing_qemu_is_named_with_its_package():
    with pytest.raises(ProviderError, match="On Debian: apt install qemu-system-x86"):
        choose_hardware({}, {"PATH": "/nowhere:."})


@pytest.mark.parametrize(
    ("device", "accelerator", "tried"),
    [
        ("/dev/null", "auto", [True, False]),
        ("/dev/null", "kvm", [True]),
        ("/dev/null", "emulate", [False]),
        ("/nowhere/kvm", "auto", [False]),
    ],
)
def test_kvm_is_tried_first_where_it_opens(monkeypatch, device, accelerator, tried):
    monkeypatch.setattr(hardware, "KVM_DEVICE", device)
    machines = choose_hardware({"qemu.accelerator": accelerator}, PATH)
    assert [machine.kvm for machine in machines] == tried


@pytest.mark.parametrize(
    ("text", "size"), [("768", 768), ("1g", 1024), ("1 GiB", 1024), ("1GB", 953)]
)
def test_memory_is_read_in_any_unit(text, size):
    assert choose_hardware({"qemu.memory": text}, PATH)[-1].memory_mib == size


@pytest.mark.parametrize(("variable", "taken"), [("theirs", "theirs"), ("", "files")])
def test_the_sessions_own_variable_overrides_the_option(tmp_path, monkeypatch, variable, taken):
    config = tmp_path / ".py-sandboxes"
    config.write_text("qemu.memory=files")
    monkeypatch.setenv("PYSB_QEMU_MEMORY", "ours")
    environ = os.environ | {"PYSB_PROVIDER": "qemu", "PYSB_QEMU_MEMORY": variable}
    with Session(config, cwd=tmp_path, environ=environ) as session:
        assert f"cannot use '{taken}' for qemu.memory" in session.run("1").error.evalue


def saved(folder: Path, recipe: object, source: Path) -> snapshot.Slot:
    slot = snapshot.Slot(folder, recipe)
    with snapshot.try_lock(folder), slot.draft() as file:
        file.write(b"state")
        snapshot.append_manifest(file, {str(source): snapshot.fingerprint(source.lstat())}, [1])
    return slot


SPOILERS = {
    "an input is edited": lambda slot, source: source.write_text("longer"),
    "an input is removed": lambda slot, source: source.unlink(),
    "it is cut short": lambda slot, source: os.truncate(slot.path, slot.path.stat().st_size - 3),
    "it is empty": lambda slot, source: os.truncate(slot.path, 0),
    "it is no snapshot": lambda slot, source: slot.path.write_bytes(b"[]\2" + bytes(7)),
}


@pytest.mark.parametrize("case", SPOILERS)
def test_a_snapshot_is_used_until(tmp_path, case):
    (source := tmp_path / "module.py").write_text("old")
    slot = saved(tmp_path / "cache", "recipe", source)
    state, notes = slot.load()
    with state:
        assert (state.read(5), notes) == (b"state", [1])
    assert snapshot.Slot(tmp_path / "cache", "another recipe").load() is None
    SPOILERS[case](slot, source)
    assert slot.load() is None


def test_only_the_snapshots_last_used_are_kept(tmp_path):
    slots = []
    for number in range(snapshot.KEPT_SNAPSHOTS):
        slots.append(saved(tmp_path, number, Path(__file__)))
        os.utime(slots[-1].path, (number, number))
    slots[0].load().state.close()
    saved(tmp_path, "new", Path(__file__))
    assert [slot for slot in slots if not slot.path.exists()] == [slots[1]]


def test_the_order_of_the_floors_paths_does_not_ask_for_another_snapshot(tmp_path):
    machine, floor = choose_hardware({}, PATH)[-1], plan_floor()
    floors = (floor, Floor(*(paths[::-1] for paths in floor)), floor._replace(readable=()))
    same, turned, other = (Recipe.of(machine, each, {}, {}).slot(tmp_path).path for each in floors)
    assert same == turned != other


def test_one_process_prepares_at_a_time(tmp_path):
    with snapshot.try_lock(tmp_path):
        assert snapshot.try_lock(tmp_path) is None
    snapshot.try_lock(tmp_path).close()
