"""Makes the snapshot: boots a guest until its worker waits for a first frame, and saves it."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pysb_kernel.broker.folders import PrivateFolders
from pysb_kernel.broker.rules import Rules
from pysb_kernel.policy.compiled import compile_rules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.vm import protocol
from pysb_kernel.vm.supervisor.file_service import FileService
from pysb_kernel.vm.supervisor.guest import Guest, GuestEnded
from pysb_kernel.vm.supervisor.nodes import Node, Nodes, is_setting
from pysb_kernel.vm.supervisor.view import Places, View
from pysb_kernel.wire.frames import Message
from pysb_providers.errors import ProviderError
from pysb_providers.floor import Floor
from pysb_providers.python_paths import site_folders, with_user_site
from pysb_providers.qemu import hardware as machines
from pysb_providers.qemu import snapshot
from pysb_providers.qemu.hardware import Hardware
from pysb_providers.qemu.initramfs import Command, write_initramfs
from pysb_providers.qemu.machine import Machine

KVM_BOOT_SECONDS = 10
STEP_SECONDS = 600

#: Python and the C library read these only when they start.
_EARLY_VARIABLES = ("LD_", "PYTHON", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_")
_POLL_SECONDS = 0.05

Say = Callable[[str], None]


class Recipe(NamedTuple):
    """All that a snapshot depends on, but for the files that its guest reads."""

    hardware: Hardware
    floor: Floor
    worker_environ: dict[str, str]
    search_paths: dict[str, str]

    @classmethod
    def of(
        cls,
        hardware: Hardware,
        floor: Floor,
        environ: Mapping[str, str],
        search_paths: dict[str, str],
    ) -> "Recipe":
        early = {
            name: environ[name] for name in sorted(environ) if name.startswith(_EARLY_VARIABLES)
        }
        return cls(hardware, floor, early, search_paths)

    def slot(self, folder: Path) -> snapshot.Slot:
        hooks = sorted(str(path) for sites in site_folders() for path in Path(sites).glob("*.pth"))
        processor = machines.processor() if self.hardware.kvm else None
        floor = [sorted(paths) for paths in self.floor]  # Their order varies from run to run.
        given = [self.hardware, floor, self.worker_environ]
        return snapshot.Slot(folder, [*given, _agent_command(self), hooks, processor])


async def obtain(recipes: list[Recipe], folder: Path, say: Say) -> tuple[Recipe, snapshot.Snapshot]:
    """Load a snapshot of the first recipe that works here, after making it if need be."""
    *accelerated, last = recipes
    for recipe in accelerated:
        try:
            if found := await _load_or_make(recipe, folder, say, optional=True):
                return recipe, found
        except GuestEnded:
            machines.note_kvm_failure(folder)
            say("KVM opens here but runs no guest, so the machine will be emulated.")
    try:
        found = await _load_or_make(last, folder, say, optional=False)
    except GuestEnded as error:
        cure = " To do without KVM, set PYSB_QEMU_ACCELERATOR=emulate." if last.hardware.kvm else ""
        raise ProviderError(f"Provider qemu could not prepare its machine: {error}{cure}") from None
    assert found is not None
    return last, found


def restore_files(notes: Any, view: View) -> FileService:
    """Take up serving files where the saved guest left off."""
    nodes = Nodes(notes["next"])
    service = FileService(view, nodes)
    view.broker_pid = notes["broker"]
    for number, path, identity, lookups, handles in notes["nodes"]:
        node = nodes.add(Node(number, path, tuple(identity), lookups))
        for handle in handles:
            service.reopen(node, handle)
    return service


async def _load_or_make(
    recipe: Recipe, folder: Path, say: Say, *, optional: bool
) -> snapshot.Snapshot | None:
    slot, waiting = recipe.slot(folder), False
    while not (found := slot.load()):
        if optional and machines.kvm_has_failed(folder):
            return None
        if lock := snapshot.try_lock(folder):
            with lock:
                return slot.load() or await _make(recipe, slot, say)
        if not waiting:
            say("Waiting for another kernel, which is preparing the virtual machine.")
        waiting = True
        await asyncio.sleep(5 * _POLL_SECONDS)
    return found


class _RecordingNodes(Nodes):
    """Notes each file as it was when the guest first saw it."""

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view = view
        self.inputs: dict[str, list[int]] = {}

    def look_up(self, path: str, status: os.stat_result) -> Node:
        node = super().look_up(path, status)
        # A .pyc follows its source, which is looked up too. Settings are read anew when needed.
        passing = node.is_folder or path.endswith(".pyc") or is_setting(path, status)
        if not passing and self._view.is_fixed(node):
            self.inputs.setdefault(path, snapshot.fingerprint(status))
        return node


async def _make(recipe: Recipe, slot: snapshot.Slot, say: Say) -> snapshot.Snapshot:
    hardware = recipe.hardware
    manner = "KVM" if hardware.kvm else "emulation"
    say(f"Preparing a virtual machine under {manner}. This is done once for this environment.")
    scratch = PrivateFolders.create(None)
    rules = Rules(compile_rules(Profile("start"), Protected()))
    view = View(Places(recipe.floor, "/", scratch.home, packages=scratch.tmp), rules, _ignore)
    nodes = _RecordingNodes(view)
    try:
        for part in (hardware.qemu, hardware.kernel.image.resolve(), *_own_sources()):
            nodes.inputs[str(part)] = snapshot.fingerprint(part.lstat())
        guest, listening = _boot(recipe, Path(scratch.tmp, "initramfs"), view, nodes, say)
        try:
            await _warm_up(guest, listening, recipe, say)
            say("Step 4 of 4: saving a snapshot.")
            await _pause_when_idle(guest)
            with slot.draft() as file:
                guest.machine.save(file)
                snapshot.append_manifest(file, nodes.inputs, _notes(nodes, view))
        finally:
            guest.end()
    finally:
        nodes.close()
        scratch.remove()
    if found := slot.load(just_made=True):
        return found
    raise ProviderError(
        f"Provider qemu cannot read back {slot.path}. Check that its disk has room."
    )


def _boot(
    recipe: Recipe, initramfs: Path, view: View, nodes: Nodes, say: Say
) -> tuple[Guest, asyncio.Event]:
    hardware = recipe.hardware
    say(f"Step 1 of 4: booting {hardware.kernel.image}.")
    with initramfs.open("wb") as file:
        write_initramfs(file, hardware.kernel, _agent_command(recipe))
    listening = asyncio.Event()
    machine = Machine(hardware, file, resume=False)
    return Guest(machine, FileService(view, nodes), lambda _: listening.set()), listening


async def _warm_up(guest: Guest, listening: asyncio.Event, recipe: Recipe, say: Say) -> None:
    await guest.hear_init(KVM_BOOT_SECONDS if recipe.hardware.kvm else STEP_SECONDS)
    await guest.refresh(STEP_SECONDS)
    say("Step 2 of 4: starting Python.")
    await guest.wait(STEP_SECONDS, "start Python", listening)
    say("Step 3 of 4: starting the worker.")
    started: asyncio.Queue[Message] = asyncio.Queue()
    guest.ask("warm_up", {"environ": recipe.worker_environ}, STEP_SECONDS, started.put_nowait)
    if error := (await started.get()).get("error"):
        raise GuestEnded(error)


async def _pause_when_idle(guest: Guest) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if guest.ended.done():
            raise GuestEnded(guest.ended.result())
        guest.machine.pause()
        if guest.is_idle:
            return
        guest.machine.resume()


def _notes(nodes: Nodes, view: View) -> object:
    known = [
        (node.number, node.path, node.identity, node.lookups, [h.number for h in node.handles])
        for node in nodes
    ]
    return {"nodes": known, "next": nodes.next_number(), "broker": view.broker_pid}


def _own_sources() -> list[Path]:
    """The guest reads few of them, but they decide how it is built and what it was told."""
    packages = (Path(__file__).parents[1], Path(snapshot.__file__).parent)
    return [source for package in packages for source in package.rglob("*.py")]


def _agent_command(recipe: Recipe) -> Command:
    environ = {name: paths for name, paths in recipe.search_paths.items() if paths}
    environ |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), protocol.GUEST_SCRATCH)
    argv = [sys.executable, "-P", "-B", "-Xutf8", "-m", "pysb_kernel.vm.guest.agent"]
    os.umask(umask := os.umask(0))
    return Command(argv, with_user_site(environ), os.getuid(), os.getgid(), umask)


def _ignore(_: object) -> None:
    """No cell has run, so a refusal has nobody to be shown to."""
