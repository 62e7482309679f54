"""Puts a worker's broker and gateway under a profile, and words it for the worker itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.environment import withheld_variables
from pysb_kernel.policy.exposure import READ
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.work_folder import WorkFolder
from pysb_kernel.profiles.host import worker_environment
from pysb_kernel.session.confinement.client import OnRefusal
from pysb_kernel.session.import_guard import distrust
from pysb_kernel.session.launch import Launched
from pysb_kernel.session.own_setup import OwnSetup
from pysb_kernel.session.repeats import Repeats
from pysb_kernel.session.services import Services
from pysb_kernel.wire.frames import Message

if TYPE_CHECKING:
    from pysb_kernel.session.gateway_handle import GatewayHandle


class Enforcement:
    def __init__(self, services: Services, launched: Launched, on_refusal: OnRefusal) -> None:
        self._services = services
        self._confinement, self._launch = launched
        self._on_refusal = on_refusal
        self.own_setup = OwnSetup(services.environ)
        self._enforced, self._protected = self._launch.profile, self._launch.protected
        self._gateway: GatewayHandle | None = None
        self._owes_certificates = False  # The gateway ended as it started, and gets one more try.
        self._work_folder: WorkFolder | None = None
        #: A refused call was let through, and its file stays visible until the view is updated.
        self.has_let_through = False
        self.repeats = Repeats(self._confinement)

    async def apply(self, profile: Profile, *, is_resting: bool) -> bool:
        """Return whether the worker needs a new briefing even if it knows this profile."""
        await self.repeats.collect()
        is_new = profile is not self._enforced
        has_new_network = await self._apply_network(profile, is_resting=is_resting)
        if is_new and profile != self._enforced:
            protected = self._services.resolver.protected  # It moves with the folder.
            distrust(profile.files.writable, protected)
            narrows = not within(self._enforced, profile)
            moved = None if protected is self._protected else protected
            await self._confinement.set_profile(profile, revoke=narrows, protected=moved)
            self._protected = protected
        self._enforced = profile
        # Looking for replaced files costs time for each rule, and can wait for the next request.
        is_due = is_new or self.has_let_through or not is_resting
        self.has_let_through = False
        has_new_view = is_due and await self._confinement.update_view(
            whole=self._services.approvals.learning
        )
        return has_new_view or has_new_network

    async def _apply_network(self, profile: Profile, *, is_resting: bool) -> bool:
        """Return whether the worker's variables may differ, even under the same profile."""
        approvals = self._services.approvals
        may_gain_rules = profile.asks(person=approvals.has_met_a_person) or approvals.learning
        if self._gateway is None and (profile.net or profile.secrets or may_gain_rules):
            from pysb_kernel.session.gateway_handle import GatewayHandle

            self._gateway = GatewayHandle(self._services.environ, self._on_refusal)
            await self._gateway.attach(self._confinement)
            await self._gateway.set_profile(profile)
            self._owes_certificates = self._gateway.lacks_bundle
            return True
        if self._gateway and profile is not self._enforced:
            await self._gateway.set_profile(profile)
            self._owes_certificates = self._gateway.lacks_bundle
        elif self._gateway and self._owes_certificates and not is_resting:
            self._owes_certificates = False
            await self._gateway.set_profile(profile)
            return True
        return False

    def network_variables(self, profile: Profile) -> dict[str, str]:
        """Raises ValueError if one of the profile's secrets is missing."""
        return self._gateway.environment(profile) if self._gateway else {}

    def take_reached(self) -> set[str]:
        return self._gateway.take_reached() if self._gateway else set()

    def briefing(self, profile: Profile, network_variables: dict[str, str]) -> Message:
        folder, environ = str(self._services.resolver.folder), self._services.environ
        is_own = not self._launch.private
        own = self.own_setup.variables(profile) if is_own else {}
        return {
            "op": "profile",
            "language": profile.language.to_json(),
            "environ": own | worker_environment(profile, environ) | network_variables,
            "own_setup": self.own_setup.briefing(profile) if is_own else {},
            "withheld": [] if self._launch.private else withheld_variables(profile, environ),
            "home": self._launch.user.get("home"),
            "outputs": profile.outputs,
            **self._start_folder(profile, folder),
        }

    def _start_folder(self, profile: Profile, folder: str) -> Message:
        is_readable = profile.files.access(folder, ()).level >= READ
        if self._work_folder is None and self._launch.private:
            self._work_folder = WorkFolder.of(profile, folder)
        if self._work_folder is None:
            return {"folder": folder, "folder_is_readable": is_readable}
        # A rule that is accepted later does not move the cells away from their files.
        root, work = str(self._confinement.work_folder), self._work_folder
        start = {"folder": work.start(root), "folder_is_readable": True}
        return start | {"work_links": work.links(root, profile), "work_stands_for": folder}

    async def close(self) -> None:
        if self._gateway:
            await self._gateway.close()
