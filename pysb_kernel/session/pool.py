"""A session's workers: the shared one, one for each private profile, and a warm spare."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from pysb_kernel.policy.errors import ProfileError, SelectionRefused, UnknownProfile
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.launch import Launched, Launcher, provider_for
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import CellError, Requester
from pysb_kernel.session.scope import ProfileScope, Purpose
from pysb_kernel.session.services import Services, Tasks
from pysb_kernel.session.worker import Worker
from pysb_providers.errors import ProviderError

_LAST_LINES = 5
NOBODY = Requester(publish=lambda *_: None)
ROLLED_BACK = (
    "The variables were rolled back to their state before {when}. Threads, child processes "
    "and {connections} are lost; changes to files stay."
)


class WorkerKey(NamedTuple):
    """Names a worker. Text under a pin gets private workers apart from everyone else's."""

    private_profile: str | None = None
    pin: str | None = None

    @classmethod
    def of(cls, profile: Profile, pin: str | None = None) -> "WorkerKey":
        if profile.state != "private":
            return cls()
        return cls(profile.name, None if pin == profile.name else pin)

    def admits(self, profile: Profile) -> bool:
        """The file may change under a private worker, which serves no profile but its own."""
        return self.private_profile in (None, WorkerKey.of(profile).private_profile)

    @property
    def lost_variables(self) -> str:
        whose = f'profile "{self.private_profile}"' if self.private_profile else "the notebook"
        return f"All variables of {whose} are lost."


@dataclass(eq=False)
class Member:
    worker: Worker
    booted: asyncio.Future[None]
    resting_profile: Callable[[], Profile]


class Pool:
    def __init__(self, services: Services, launcher: Launcher) -> None:
        self.news: list[str] = []  # of losses between cells, for the next cell to show
        self._services = services
        self._launcher = launcher
        self._members: dict[WorkerKey, Member] = {}
        # Workers of which only copies are left, for a mark or a step that may bring them back.
        self._shelved: dict[Member, WorkerKey] = {}
        self._spare: Member | None = None
        self._closing = Tasks()
        self._has_launched = False

    def __iter__(self) -> Iterator[Worker]:
        return (member.worker for member in list(self._members.values()))

    def key_of(self, worker: Worker) -> WorkerKey:
        return next(key for key, member in self._members.items() if member.worker is worker)

    def adopt(self, launched: Launched) -> None:
        """Take on the default profile's worker, which was launched ahead of the engine."""
        member = self._boot(launched)
        member.resting_profile = self._services.resolver.default
        self._members[WorkerKey.of(launched.launch.profile)] = member

    async def get(self, key: WorkerKey, scope: ProfileScope, own: Callable[[], Profile]) -> Worker:
        """Return a live worker. A private one rests under `own`; the shared one, the default."""
        resting = own if key.private_profile else self._services.resolver.default
        if (member := self._members.get(key)) and member.booted.done():
            await self._recover_from_rest(member.worker)
        while self.news and scope.purpose.cell:
            scope.say(f"Between cells {self.news.pop(0).replace('The next cell', 'This cell')}")
        if key not in self._members:
            self._members[key] = self._new_member(key, resting())
        member = self._members[key]
        member.resting_profile = resting
        if not member.booted.done():
            member.worker.confinement.on_progress = scope.say
        try:
            await asyncio.shield(member.booted)
        except Exception:
            self._remove(key)
            raise
        self._check_provider(key, member.worker, scope.profile)
        return member.worker

    def resting(self, worker: Worker, requester: Requester) -> ProfileScope:
        """The scope that covers the worker's threads and tasks until its next request."""
        key = self.key_of(worker)
        own = self._members[key].resting_profile

        def resolve() -> Profile:
            with suppress(ProfileError, SelectionRefused, UnknownProfile):
                if key.admits(profile := own()):
                    return profile
            # Its profile has gone. It keeps its variables and its limits, and no access.
            last = worker.scope.profile
            closed = Profile(last.name, state=last.state, outputs="text")
            return replace(closed, language=last.language, limits=last.limits)

        purpose = Purpose(pin=key.pin, is_rest=True)
        return ProfileScope(self._services, requester.afterwards(), resolve, purpose)

    async def recover(self, worker: Worker, when: str, count: int | None = None) -> str:
        """Go on after the worker's process was lost, and say what that cost.

        `when` names the request that it was serving, and `count` is that cell's number.
        """
        key = self.key_of(worker)
        with suppress(OSError, ProviderError, WorkerLost):
            if said := await self._roll_back(worker, when, count):
                return said
        await self._shelve(key)
        self.close_unneeded()
        return f"{key.lost_variables} The next cell gets a new worker."

    async def _roll_back(self, worker: Worker, when: str, count: int | None) -> str | None:
        is_meant = worker.process.is_leaving
        await worker.stop("was lost")
        parked = worker.copies.latest
        if is_meant or not parked or not (copy := await worker.copies.take(parked)):
            return None
        cells = list(parked.cells_since)
        resting = self.resting(worker, worker.scope.requester)
        await worker.go_back_to(parked, copy, resting, is_undo=False)
        for _, tell in cells:
            tell()
        if cells and cells[0][0] != count:
            when = f"cell [{cells[0][0]}]"
        lost = "open connections" if parked.connections else "what was half read from connections"
        return ROLLED_BACK.format(when=when, connections=lost)

    async def settle(self) -> None:
        """Return when every worker has started, and none is lost."""
        for key, member in list(self._members.items()):
            await asyncio.wait([member.booted])
            if member.booted.cancelled() or member.booted.exception():
                self._remove(key)
            else:
                await self._recover_from_rest(member.worker)

    def members(self) -> dict[WorkerKey, Member]:
        return dict(self._members)

    async def rearrange(
        self, wanted: Mapping[WorkerKey, Member] | None, returning: Iterable[Worker]
    ) -> None:
        """Have just the `wanted` members; or, with None, let the `returning` ones back in."""
        if wanted is None:
            places = {member.worker: (key, member) for member, key in self._shelved.items()}
            places |= {member.worker: (key, member) for key, member in self._members.items()}
            wanted = self._members | dict(places[worker] for worker in returning)
        for key, member in list(self._members.items()):
            if wanted.get(key) is not member:
                await self._shelve(key)
        self._members = dict(wanted)
        for member in wanted.values():
            self._shelved.pop(member, None)

    async def _shelve(self, key: WorkerKey) -> None:
        member = self._members.pop(key)
        self._shelved[member] = key
        member.worker.copies.drop()
        with suppress(ProviderError):
            await member.worker.stop("was set aside")

    def close_unneeded(self) -> None:
        for member in [one for one in self._shelved if not one.worker.copies.are_held]:
            del self._shelved[member]
            self._closing.start(_close(member))

    async def reset(self) -> None:
        """End every worker. The next request starts a fresh one."""
        members = [*self._members.values(), *self._shelved]
        self._members, self._shelved, self.news = {}, {}, []
        await asyncio.shield(asyncio.gather(*(self._closing.start(_close(m)) for m in members)))

    def dismiss(self, key: WorkerKey) -> None:
        """End a worker that was needed for one request."""
        if key in self._members:
            self._remove(key)

    def abandon(self) -> None:
        """End every worker, once there is no event loop to do it on."""
        for member in filter(None, (*self._members.values(), *self._shelved, self._spare)):
            member.worker.confinement.kill()

    async def close(self) -> None:
        self._drop_spare()
        await self.reset()
        await self._closing.finish()

    async def _recover_from_rest(self, worker: Worker) -> None:
        if loss := worker.loss:
            self.news.append(f"the worker {loss}. {await self.recover(worker, 'that')}")

    def _new_member(self, key: WorkerKey, profile: Profile) -> Member:
        if not key.private_profile:
            return self._launch(profile, private=False)
        is_first = not self._has_launched
        blank = Profile("spare", env=profile.env, state="private", provider=profile.provider)
        member = self._take_spare(blank) or self._launch(profile, private=True)
        if not is_first:
            self._closing.start(self._warm_spare(blank, after=member.booted))
        return member

    def _take_spare(self, blank: Profile) -> Member | None:
        spare = self._spare
        if spare and not spare.worker.loss:
            launch = spare.worker.launch
            if (launch.profile, launch.provider) == (blank, self._provider_for(blank)):
                self._spare = None
                return spare
        self._drop_spare()
        return None

    async def _warm_spare(self, blank: Profile, after: asyncio.Future[None]) -> None:
        await asyncio.wait([after])
        # The cell that asked for a worker goes first.
        await asyncio.sleep(0.1)
        if self._members and self._spare is None:
            with suppress(Exception):
                self._spare = self._launch(blank, private=True)

    def _drop_spare(self) -> None:
        if spare := self._spare:
            self._spare = None
            self._closing.start(_close(spare))

    def _launch(self, profile: Profile, *, private: bool) -> Member:
        services = self._services
        return self._boot(
            self._launcher(services.resolver, services.environ, profile, private=private)
        )

    def _boot(self, launched: Launched) -> Member:
        self._has_launched = True
        profile = launched.launch.profile
        booting = ProfileScope(self._services, NOBODY, lambda: profile, Purpose(is_quiet=True))
        launched.confinement.on_progress = booting.say
        worker = Worker(launched, booting)
        booted = asyncio.ensure_future(_boot_or_explain(worker))
        # Whoever needs the worker is told of a failure; nobody else has to be.
        booted.add_done_callback(lambda done: done.cancelled() or done.exception())
        return Member(worker, booted, lambda: profile)

    def _remove(self, key: WorkerKey) -> None:
        self._closing.start(_close(self._members.pop(key)))

    def _provider_for(self, profile: Profile) -> str:
        return provider_for(self._services.resolver, profile)

    def _check_provider(self, key: WorkerKey, worker: Worker, profile: Profile) -> None:
        resolver = self._services.resolver
        wanted = self._provider_for(profile) if key.private_profile else resolver.provider
        running = worker.confinement.provider
        if wanted not in ("auto", running, worker.launch.provider):
            raise CellError(
                "ProviderError",
                f"The profile file now asks for the provider {wanted}, but the worker runs under "
                f"{running}. Restart the kernel to change it, or put the old provider back.",
            )
        if profile.kept_to_programs and not worker.confinement.names_programs:
            raise CellError(
                "ProviderError",
                f"The provider {running} cannot tell which program connects, as "
                f'{profile.kept_to_programs} in the profile "{profile.name}" needs. '
                "Remove `programs`, or choose another provider.",
            )
        if profile.devices and not worker.confinement.has_devices:
            raise CellError(
                "ProviderError",
                f"The provider {running} cannot give devices: {min(profile.devices)}, which the "
                f'profile "{profile.name}" has. Remove the rule, or choose another provider.',
            )


async def _boot_or_explain(worker: Worker) -> None:
    said: list[str] = []
    listener = Requester(publish=lambda _, content, *__: said.append(content.get("text", "")))
    worker.scope.requester = listener
    try:
        async with asyncio.timeout(seconds := worker.confinement.boot_seconds):
            await worker.boot()
    except TimeoutError:
        message = f"The worker did not start within {seconds:g} s. Run the cell again."
        raise CellError("WorkerDied", message) from None
    except WorkerLost as loss:
        worker.output.drain()
        last_words = "\n".join("".join(said)[-2000:].splitlines()[-_LAST_LINES:])
        raise CellError("WorkerDied", f"The worker {loss} as it started.\n{last_words}") from None
    finally:
        worker.scope.requester = NOBODY


async def _close(member: Member) -> None:
    member.booted.cancel()
    await asyncio.wait([member.booted])
    await member.worker.close()
