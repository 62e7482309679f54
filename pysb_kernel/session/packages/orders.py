"""Answers a worker's order to install or uninstall: it asks the person, and reports pip's output.

The worker sends the order's `words`, and then asks with none until an answer ends the order:

    {text}               more output
    {text, status}       it is over, with pip's status
    {text, variables}    nothing lasting was done: run pip in the worker, with these variables
"""

import asyncio
import os
from weakref import WeakKeyDictionary

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.exposure import WRITE
from pysb_kernel.policy.network_decisions import Destination, judge
from pysb_kernel.policy.packages import Order
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.wording import printable
from pysb_kernel.session.packages.indexes import PYPI, Indexes, host_of
from pysb_kernel.session.packages.installer import Installer, Say
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.store.packages import Layer
from pysb_kernel.wire.frames import Frame, Message
from pysb_providers.links import real_path

_MAX_UNREAD = 256
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_UNCHANGED = "The project's packages are as they were.\n"
_NO_FIRST_INDEX = (
    "uv takes a package from the first index that has it. Here pip does the work, which would take "
    "the newest from any of your indexes, even a stranger's of the same name. If you want that, "
    "use %pip install, or set UV_INDEX_STRATEGY=unsafe-best-match where Jupyter starts."
)
_TOKEN_KEPT_OUT = (
    "Your own index is not used, because its address may hold a token, which no cell gets. "
    "Name an index with --index-url.\n"
)

_answers: "WeakKeyDictionary[ProfileScope, asyncio.Queue[Message]]" = WeakKeyDictionary()


async def answer(scope: ProfileScope, message: Message) -> Frame:
    if words := message["words"]:
        if scope in _answers:
            return Frame({"value": _failure("Another install of this cell is under way.")})
        answers = _answers[scope] = asyncio.Queue(_MAX_UNREAD)
        work = scope.questions.start(_serve(scope, message["tool"], words, answers))
        work.add_done_callback(lambda done: done.cancelled() and _answers.pop(scope, None))
    if scope not in _answers:
        return Frame({"value": None})
    value = await _answers[scope].get()
    if value.keys() != {"text"}:
        _answers.pop(scope, None)
    return Frame({"value": value})


async def _serve(
    scope: ProfileScope, tool: str, words: list[object], answers: "asyncio.Queue[Message]"
) -> None:
    async def say(text: str) -> None:
        await answers.put({"text": text})

    try:
        outcome = await _Request(scope, tool, Order.parse(words), say).decide()
    except Exception as error:  # Whatever it is, pip waits for an answer.
        reason = printable(str(error), 2000).rstrip(".")
        if _may_last(scope):
            outcome = _failure(f"This order was not carried out: {reason}.")
        else:
            outcome = {"text": "", "variables": {}}
    await answers.put(outcome)


def _failure(reason: str) -> Message:
    return {"text": f"{reason} {_UNCHANGED}".lstrip(), "status": 1}


def _may_last(scope: ProfileScope) -> bool:
    """A private worker is for hostile code, which gets no chance to ask."""
    return scope.may_ask and scope.profile.state != "private"


class _Request:
    def __init__(self, scope: ProfileScope, tool: str, order: Order, say: Say) -> None:
        self._scope, self._order, self._say = scope, order, say
        self._resolver, environ = scope.services.resolver, scope.services.environ
        self._layer = Layer.of(self._resolver.project, environ)
        is_install = order.action == "install"
        self._indexes = Indexes.read(environ, tool, order) if is_install else Indexes((), {}, {})
        self._wants_first_index = (
            tool == "uv" and environ.get("UV_INDEX_STRATEGY") != "unsafe-best-match"
        )
        links = filter(None, map(host_of, order.links))
        self._hosts = list(dict.fromkeys([*self._indexes.hosts, *links]))

    async def decide(self) -> Message:
        scope, order = self._scope, self._order
        if not _may_last(scope):
            return self._in_the_worker("")
        if self._wants_first_index and self._indexes.are_several:
            return _failure(_NO_FIRST_INDEX)
        read, written = self._paths()
        rules = [f"net={host}" for host in self._hosts]
        rules += [f"expose-ro={path}" for path in read] + [f"expose-rw={path}" for path in written]
        try:
            if not self._resolver.may_learn:
                raise RuleRefused("This kernel accepts no rules.")
            self._resolver.widen(scope.profile, rules)
        except RuleRefused as refused:
            return self._in_the_worker(f"The project's packages cannot be changed. {refused}\n")
        can_do_without = bool(self._hosts) and all(_reaches(scope.profile, h) for h in self._hosts)
        if not await scope.judge([self._question(read, written, can_do_without)], held=True):
            return self._in_the_worker("") if can_do_without else _failure("It was not allowed.")
        status = await Installer(scope, order, self._indexes, self._say).change(self._layer, rules)
        scope.services.log.write(
            "packages", action=order.action, target=order.shown, changed=status == 0
        )
        if status:
            return _failure("")
        scope.effects.append(f"The {order.action} of {printable(order.shown)} is not taken back.")
        return {"text": "", "status": 0}

    def _paths(self) -> tuple[list[str], list[str]]:
        """What the installer must read, and the source trees, in which pip builds."""
        read = [source.folder for source in self._indexes.sources if source.folder]
        written = []
        for source in self._indexes.sources:
            if not (source.is_configured or source.host or source.folder == source.location):
                raise ValueError(f"{source.location} does not exist, or is not a real path")
        for path in self._order.sources:
            if path != real_path(path):
                raise ValueError(f"{path} is not a real path")
            if os.path.isfile(path):
                read.append(path)
            elif any(os.path.isfile(f"{path}/{name}") for name in _PROJECT_FILES):
                written.append(path)
            else:
                raise ValueError(f"{path} is no file, and has no pyproject.toml or setup.py")
        return read, written

    def _question(self, read: list[str], written: list[str], can_do_without: bool) -> Refusal:
        order, profile = self._order, self._scope.profile
        project = printable(str(self._resolver.project))
        if order.action == "uninstall":
            sentences = [f"This cell asks to uninstall {order.shown} from the project {project}"]
        else:
            sentences = [
                f"This cell asks to install {order.shown} for the project {project}",
                "That brings what it depends on, and every later kernel there can run its code",
            ]
        for verb, places in (("connect to", self._hosts), ("read", read), ("change", written)):
            if places:
                sentences.append(f"The installer may {verb} {', '.join(map(printable, places))}")
        if self._indexes.stores:
            stores = ", ".join(map(printable, self._indexes.stores))
            sentences.append(f"It may also read the packages in {stores}")
        if self._indexes.tokens:
            sentences.append("A package's build can read the token in your index's address")
        changeable = [
            path
            for path in (*read, *written)
            # An earlier cell may have run under another profile.
            if lies_in(path, {str(self._resolver.project)})
            or profile.files.access(path).level >= WRITE
        ]
        if changeable:
            sentences.append(f"Cells may have changed {', '.join(map(printable, changeable))}")
        if can_do_without:
            sentences.append("If you refuse, the profile still allows it until the kernel restarts")
        is_usual = all(source.is_configured for source in self._indexes.sources)
        steers = order.values("--config-settings") or order.values("--trusted-host")
        risk = "medium" if is_usual and not (order.links or order.sources or steers) else "high"
        rule, message = f"install={order.shown}", ". ".join(sentences)
        return Refusal("packages", order.action, order.shown, rule, message, risk, "os")

    def _in_the_worker(self, text: str) -> Message:
        """A profile that opens the host's index, and not PyPI, means that one to be used."""
        profile, variables = self._scope.profile, {}
        hosts = [source.host for source in self._indexes.sources if source.is_configured]
        is_open = all(host and _reaches(profile, host) for host in hosts)
        if hosts and is_open and not _reaches(profile, str(host_of(PYPI))):
            if self._indexes.tokens:
                text += _TOKEN_KEPT_OUT
            else:
                variables = self._indexes.variables({})
        is_mixed = "PIP_EXTRA_INDEX_URL" in variables or self._order.values("--extra-index-url")
        if self._wants_first_index and is_mixed and self._indexes.are_several:
            return _failure(_NO_FIRST_INDEX)
        return {"text": text, "variables": variables}


def _reaches(profile: Profile, host: str) -> bool:
    name, _, port = host.rpartition(":")
    return judge(profile.net, Destination(name.strip("[]"), int(port))) is None
