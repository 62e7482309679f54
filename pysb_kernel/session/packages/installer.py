"""Runs pip on a copy of the layer, in a confined process that no cell has touched.

It is no part of the pool. Its only writable place outside its private folders is the copy, which
takes the layer's place once pip has succeeded and every process of the installer has ended.
"""

import asyncio
import codecs
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from pysb_kernel.broker.folders import remove_tree
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.network import parse_secret
from pysb_kernel.policy.packages import Order
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.widening import extend, parse_rules
from pysb_kernel.profiles.host import HostContext
from pysb_kernel.session.confinement.client import readable
from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.gateway_handle import GatewayHandle
from pysb_kernel.session.import_guard import distrust
from pysb_kernel.session.launch import start_installer
from pysb_kernel.session.packages.indexes import Indexes
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.store.packages import Layer, LayerError

Say = Callable[[str], Awaitable[None]]

_LOCK_SECONDS = 0.1
_LAST_WORDS_SECONDS = 0.2
_MAX_LINE = 2**16
_PACKAGE_ENDINGS = (".whl", ".whl.metadata", ".tar.gz")


class Installer:
    def __init__(self, scope: ProfileScope, order: Order, indexes: Indexes, say: Say) -> None:
        self._scope, self._order, self._indexes, self._say = scope, order, indexes, say
        self._resolver, environ = scope.services.resolver, scope.services.environ
        self._context = HostContext.of(str(self._resolver.folder), environ)
        logins = [source for source in indexes.sources if source.secret and source.host]
        self._logins = {f"PYSB_INDEX_{number}": source for number, source in enumerate(logins)}
        passwords = {name: source.secret for name, source in self._logins.items()}
        self._gateway = GatewayHandle(
            {**environ, **indexes.gateway_environ, **passwords}, self._on_refusal
        )
        own, reading = scope.profile, ["GET", "HEAD"]  # A build script cannot upload with them.
        self._profile = Profile(
            own.name,
            files=FileRules(
                ignore=own.files.ignore,
                dotfiles_closed=True,
                sources=own.files.sources,
                named=own.files.named,
            ),
            net=tuple(rule for rule in own.net if not rule.allow),
            secrets=tuple(
                parse_secret(name, {"hosts": [{"host": source.host, "methods": reading}]})
                for name, source in self._logins.items()
            ),
            state="private",
            limits=own.limits,
        )
        self._confinement: Confinement | None = None

    async def change(self, layer: Layer, rules: Sequence[str]) -> int:
        """Return pip's status. Only 0 means that the layer has changed."""
        self._add_rules(rules)
        async with _drafting(layer, self._say) as draft:
            if (status := await self._run(draft)) == 0:
                layer.replace(f"{draft}/prefix", str(self._resolver.project))
        return status

    def _add_rules(self, rules: Sequence[str]) -> None:
        self._profile, _ = extend(self._profile, parse_rules(rules, self._context)[1])
        distrust(self._profile.files.writable, self._resolver.protected)

    async def _run(self, draft: str) -> int:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[int] = loop.create_future()

        def on_exit(pid: int, status: int) -> None:
            if pid in (0, confinement.pid) and not ended.done():
                ended.set_result(status)

        def on_breach(key: str, detail: str) -> None:
            self._scope.say(f"The installer was ended, because it passed {key}. {detail}")
            on_exit(0, 1)

        environ = self._scope.services.environ
        confinement = start_installer(self._resolver, environ, self._profile, draft)
        self._confinement = confinement
        pipes = (confinement.stdout, confinement.stderr)
        relays = [asyncio.ensure_future(self._relay(pipe)) for pipe in pipes]
        try:
            await confinement.attach(self._on_refusal, on_breach, on_exit)
            await confinement.update_view()
            await self._gateway.attach(confinement)
            await self._gateway.set_profile(self._profile)
            confinement.begin_cell()
            confinement.channel.setblocking(False)
            await loop.sock_sendall(confinement.channel, self._instructions())
            status = await ended
            await asyncio.wait(relays, timeout=_LAST_WORDS_SECONDS * confinement.slowness)
            return status
        finally:
            try:
                for relay in relays:
                    relay.cancel()
                await self._gateway.close()
                await confinement.close()
            finally:
                confinement.kill()
                confinement.channel.close()
                for pipe in pipes:
                    loop.remove_reader(pipe)
                    os.close(pipe)

    def _instructions(self) -> bytes:
        variables = self._gateway.environment(self._profile)
        placeholders = {source: variables.pop(name) for name, source in self._logins.items()}
        variables |= self._indexes.variables(placeholders)
        return json.dumps({"words": self._order.words, "environ": variables}).encode() + b"\n"

    async def _relay(self, pipe: int) -> None:
        """By whole lines, so that what is to be masked comes in one piece."""
        os.set_blocking(pipe, False)
        decoder, pending = codecs.getincrementaldecoder("utf-8")("replace"), ""
        while True:
            await readable(pipe)
            with suppress(BlockingIOError):
                pending += decoder.decode(data := os.read(pipe, _MAX_LINE))
                is_due = not data or len(pending) > _MAX_LINE
                if end := len(pending) if is_due else pending.rfind("\n") + 1:
                    await self._say(self._indexes.masked(pending[:end]))
                    pending = pending[end:]
                if not data:
                    return

    async def _on_refusal(self, refused: Refusal, held: bool) -> bool:
        """Whatever else it wants is judged as if the cell had wanted it."""
        rule = refused.rule if held else None
        is_allowed = bool(rule and self._needs_no_question(refused, rule))
        if not (is_allowed or await self._scope.judge([refused], held=held)) or rule is None:
            return False
        with suppress(RuleRefused):  # pip connects many times.
            self._add_rules([rule])
            assert self._confinement
            await self._gateway.set_profile(self._profile)
            await self._confinement.set_profile(self._profile)
        return True

    def _needs_no_question(self, refused: Refusal, rule: str) -> bool:
        try:
            is_allowed = self._resolver.widen(self._scope.profile, [rule]) is self._scope.profile
        except RuleRefused:
            return False
        if refused.kind == "net":
            return is_allowed or self._indexes.is_on_intranet(refused)
        is_package = rule.startswith("expose-ro=") and refused.target.endswith(_PACKAGE_ENDINGS)
        if is_package and lies_in(refused.target, set(self._indexes.stores)):
            return True
        # A cell may have written what it can read. A local source is known to be such a thing.
        return is_allowed and bool(self._order.sources)


@asynccontextmanager
async def _drafting(layer: Layer, say: Say) -> AsyncIterator[str]:
    """Hold the lock, and give a folder with a copy of the layer as its `prefix`."""
    if not (lock := layer.try_lock()):
        await say("Waiting for another kernel, which is changing this project's packages.\n")
        while not (lock := layer.try_lock()):
            await asyncio.sleep(_LOCK_SECONDS)
    with lock:
        try:
            layer.describe()
            draft = layer.new_draft()
            if os.path.isdir(layer.current):
                await _copy(layer.current, f"{draft}/prefix")
            yield draft
        finally:
            await asyncio.to_thread(remove_drafts, layer.drafts())


def remove_drafts(drafts: Sequence[str]) -> None:
    for draft in drafts:
        with suppress(OSError):  # The next install tries again.
            remove_tree(draft)


async def _copy(source: str, destination: str) -> None:
    """Not by hard links, through which a build script that fails could have changed the layer."""
    command = ("cp", "-a", "--reflink=auto", "--", source, destination)
    pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    copying = await asyncio.create_subprocess_exec(
        *command, stdin=nothing, stderr=pipe, env={"PATH": os.defpath}
    )
    try:
        _, complaint = await copying.communicate()
    finally:
        if copying.returncode is None:
            copying.kill()
    if copying.returncode:
        reason = complaint.decode(errors="replace").partition("\n")[0]
        raise LayerError(f"The project's packages could not be copied: {reason}")
