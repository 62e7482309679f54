"""Why a profile allows or refuses one access."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from pysb_kernel.policy import devices, network_decisions, network_hosts
from pysb_kernel.policy.denial import refusal
from pysb_kernel.policy.environment import passing_on, why_never_passed
from pysb_kernel.policy.exposure import WRITE
from pysb_kernel.policy.files import FilePolicy, decide, originals_named
from pysb_kernel.policy.language import registry, vocabulary
from pysb_kernel.policy.language.rules import NameRules, name_set
from pysb_kernel.policy.network import DEFAULT_PORT
from pysb_kernel.policy.operations import File, Operation
from pysb_kernel.policy.profile import KEYS, Profile
from pysb_kernel.policy.protected import Protected, lies_in
from pysb_kernel.policy.variables import RESERVED
from pysb_kernel.policy.wording import printable, quoted, suggestion
from pysb_kernel.profiles.host import HostContext, worker_environment
from pysb_providers.links import real_path


class Verdict(NamedTuple):
    """`rules` are those in force that decided it."""

    allowed: bool
    message: str
    rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Explainer:
    profile: Profile
    protected: Protected
    #: What every worker reads, whatever its profile.
    floor: Container[str]
    #: The program that connects.
    program: str = "python"

    def explain(self, action: str, target: str) -> Verdict:
        """Raise ValueError if the action or the target makes no sense."""
        if action not in ACTIONS:
            raise ValueError(f"{quoted(action)} is not an action. {suggestion(action, ACTIONS)}")
        return ACTIONS[action](self, action, target)

    def _allows(self, attempt: str, *rules: str) -> Verdict:
        return Verdict(
            True, f"Profile {quoted(self.profile.name)} lets a cell {printable(attempt)}", rules
        )

    def _refuses(
        self, kind: str, action: str, target: str, rule: str | None, detail: str = ""
    ) -> Verdict:
        refused = refusal(self.profile.name, kind, action, target, rule, layer="os", detail=detail)
        return Verdict(False, refused.message)

    def _file(self, action: str, target: str) -> Verdict:
        path = real_path(os.path.expanduser(target))
        file = File(path, stat.S_IFMT(os.lstat(path).st_mode) if os.path.lexists(path) else 0)
        if action == "write" and not file.kind:
            action = "create"
        if action == "read" and lies_in(path, self.floor):
            return self._allows(f"read {path}, as every profile does")
        files = self.profile.files
        access = files.access(path)
        rules: tuple[str, ...] = ()
        if access.ignored_by:
            rules = (f"ignore={access.ignored_by}",)
        elif access.exposed:
            key = "expose-rw" if files.exposed[access.exposed] == WRITE else "expose-ro"
            rules = (f"{key}={access.exposed}",)
        operation = Operation(action, files=(file,))
        originals = set(filter(os.path.isfile, originals_named(operation)))
        policy = FilePolicy(self.profile.name, files, self.protected)
        refused = decide(policy, operation._replace(originals=originals))
        if refused is None:
            return self._allows(f"{action} {path}", *rules)
        if access.dotfile and refused.rule:
            refused_here = self._refuses("file", action, path, refused.rule, "Dotfiles are closed")
            return refused_here._replace(rules=rules)
        return Verdict(False, refused.message, rules if refused.rule or access.ignored_by else ())

    def _program(self, action: str, target: str) -> Verdict:
        named = os.path.abspath(shutil.which(target) or os.path.expanduser(target))
        path, programs = real_path(named), self.profile.programs
        link = os.path.join(real_path(os.path.dirname(named)), os.path.basename(named))
        if ban := programs.ban_on(path, link):
            return self._refuses("exec", action, path, None)._replace(rules=(f"exec=DENY:{ban}",))
        rules = [f"exec={p}" for p in programs.allow if lies_in(path, {p}) or lies_in(link, {p})]
        if not lies_in(path, self.floor) and not (rules and self._file("read", path).allowed):
            return self._refuses("exec", action, path, f"exec={path}")
        if not self.profile.language.allows_process_exec():
            return self._refuses("exec", action, path, "python-api=ALLOW:process-exec")
        return self._allows(f"run {path}", *sorted(rules))

    def _device(self, action: str, target: str) -> Verdict:
        wanted = KEYS["devices"].type.convert(target, HostContext("/", {}))
        shown = "the GPU" if wanted == devices.GPU else wanted
        rules = [f"devices={one}" for one in self.profile.devices if devices.covers({one}, wanted)]
        if not rules:
            return self._refuses("device", "use", shown, devices.rule_for(wanted))
        return self._allows(f"use {shown}", *sorted(rules))

    def _net(self, action: str, target: str) -> Verdict:
        parts = re.fullmatch(r"\[(.*)\](?::([0-9]{1,5}))?|([^:]*)(?::([0-9]{1,5}))?", target)
        host = network_hosts.parse_host(parts[1] or parts[3] or "") if parts else None
        if parts is None or host is None:
            raise ValueError(f"{quoted(target)} is not a host. Write it like pypi.org:443.")
        destination = network_decisions.Destination(
            host,
            int(parts[2] or parts[4] or DEFAULT_PORT),
            "udp" if action == "send" else "tcp",
            "IN" if action == "listen" else "OUT",
            self.program,
        )
        if objection := network_decisions.judge(self.profile.net, destination):
            return self._refuses(
                "net", action, objection.target, objection.rule_text, objection.detail
            )
        admitting = network_decisions.admitting(self.profile.net, destination)
        verb = "listen on" if action == "listen" else f"{action} to"
        return self._allows(f"{verb} {destination}", *(f"net={rule}" for rule in admitting))

    def _variable(self, action: str, name: str) -> Verdict:
        if any(secret.name == name for secret in self.profile.secrets):
            return self._allows(f"see a placeholder for {name}", f"secrets={name}")
        if name in RESERVED:
            return self._allows(f"see {name}, which names a private folder")
        if name in worker_environment(self.profile, {name: ""}):
            given = any(variable == name for variable, _ in self.profile.env.values)
            return self._allows(f"see {name}", *([f"env={name}"] if given else []))
        if reason := why_never_passed(self.profile, name):
            return self._refuses("env", "see", name, None, f"No rule is offered: {reason}")
        return self._refuses("env", "see", name, passing_on(name), "")

    def _import(self, action: str, module: str) -> Verdict:
        verdict = self._listed("python-import", "import", module)
        return (
            self._listed("eval-import", "import", module)
            if verdict.allowed and self.profile.language.sublanguage
            else verdict
        )

    def _call(self, action: str, name: str) -> Verdict:
        if "." not in name:
            return self._listed("eval-call", "call", name)
        rules = self.profile.language.api
        if rules is None or name not in registry.CATEGORY_OF:
            return self._allows(f"call {name}")
        entries = (name, registry.CATEGORY_OF[name], "*")
        deciding = next((entry for entry in entries if entry in rules.allow | rules.deny), None)
        if registry.allows(rules.allow, rules.deny, name):
            return self._allows(f"call {name}", f"python-api=ALLOW:{deciding}")
        if deciding is None:
            return self._refuses("api", "call", name, f"python-api=ALLOW:{name}")
        return self._refuses("api", "call", name, None)._replace(
            rules=(f"python-api=DENY:{deciding}",)
        )

    def _syntax(self, action: str, node: str) -> Verdict:
        if node not in vocabulary.KNOWN_NODES:
            hint = suggestion(node, vocabulary.KNOWN_NODES)
            raise ValueError(f"{quoted(node)} is not a syntax node. {hint}")
        return self._listed("eval-syntax", "use", node)

    def _attribute(self, action: str, name: str) -> Verdict:
        key = "eval-magic" if vocabulary.is_dunder(name) else "eval-attribute"
        return self._listed(key, "access", name)

    def _listed(self, key: str, verb: str, name: str) -> Verdict:
        rules: NameRules | None = getattr(self.profile.language.effective(), KEYS[key].field)
        if rules is None:
            return self._allows(f"{verb} {name}")

        def covering(entries: frozenset[str]) -> list[str]:
            alone = {entry: name_set(key, NameRules(frozenset({entry}))) for entry in entries}
            return sorted(entry for entry in entries if name in alone[entry])

        if name in name_set(key, rules):
            return self._allows(
                f"{verb} {name}", *(f"{key}={entry}" for entry in covering(rules.allow))
            )
        opens = name in name_set(key, NameRules(rules.allow | {name}, rules.deny))
        refused = self._refuses("language", verb, name, f"{key}={name}" if opens else None)
        return refused._replace(
            rules=tuple(f"{key}=DENY:{entry}" for entry in covering(rules.deny))
        )


ACTIONS: dict[str, Callable[[Explainer, str, str], Verdict]] = {
    **dict.fromkeys(("read", "write", "delete"), Explainer._file),
    **dict.fromkeys(("connect", "listen", "send"), Explainer._net),
    "run": Explainer._program,
    "device": Explainer._device,
    "env": Explainer._variable,
    "import": Explainer._import,
    "call": Explainer._call,
    "syntax": Explainer._syntax,
    "attribute": Explainer._attribute,
}
