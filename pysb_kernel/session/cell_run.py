"""One cell, from its first line to its reply."""

import time

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.denial import Denial
from pysb_kernel.session import choice, selector
from pysb_kernel.session.budgets import limits_of, raised_limit
from pysb_kernel.session.failures import EXPECTED, as_cell_error, error_content
from pysb_kernel.session.pool import WorkerKey
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import Cell, CellError, CellReply, EncodedVariables, Requester
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.services import Services
from pysb_kernel.session.turn import Turn
from pysb_kernel.session.worker import Worker
from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.wire.messages import text_of

BUDGET_ERROR = "BudgetExceeded"


class CellRun:
    def __init__(self, services: Services, turn: Turn, cell: Cell, origin: Requester, count: int):
        self.next_count: object = None  # as the worker has it, after cells that ran other cells
        self._services = services
        self._turn = turn
        self._cell = cell
        self._origin = origin
        self._count = count
        self._selector = selector.Selector(cell.source)
        self._scopes: list[ProfileScope] = []
        self._reply = CellReply({}, None, None, [], {})

    async def perform(self) -> CellReply:
        start, reply = time.perf_counter(), self._reply
        failure = None
        try:
            await self._run()
        except EXPECTED as error:
            failure = as_cell_error(error)
        for scope in self._scopes:
            scope.finish()
            scope.report_losses()
            reply.denials += scope.denials
        if self._services.log.failure and self._scopes:
            self._warn(self._scopes[-1])
        self._conclude(failure)
        reply.usage = {
            "wall_time": time.perf_counter() - start,
            "waiting_time": sum(scope.deadline.waited for scope in self._scopes),
            "cpu_time": None,
            "peak_memory": None,
            "iterations": None,
            "output": sum(a.quota.shown + a.quota.cut for a in self._scopes),
            "limits": {},
        } | reply.usage
        return reply

    def _scope(self, resolve: choice.Resolve) -> ProfileScope:
        scope = ProfileScope(self._services, self._origin, resolve, choice.key_of(self._cell))
        self._scopes.append(scope)
        return scope

    def _warn(self, scope: ProfileScope) -> None:
        for warning in self._services.new_warnings():
            scope.say(warning)

    async def _run(self) -> None:
        self._services.resolver.refresh()
        own = choice.base_of(self._services, self._cell.profile)
        base = self._scope(own)
        self._reply.profile = base.profile.name
        self._warn(base)
        self._selector = chosen = selector.parse(self._cell.source)
        picked = await choice.choose(self._turn, base, self._cell, chosen)
        scope = self._scope(picked.running)
        scope.count, scope.pin = self._count, picked.pin
        scope.line_offset = 0 if chosen.name else selector.leading_blank_lines(chosen.body)
        self._reply.profile = scope.profile.name
        self._reply.usage["limits"] = limits_of(scope.profile)

        # The variables that in= and out= name live where a cell with no first line would run.
        source = WorkerKey.of(base.profile)
        crosses = source != picked.home
        inputs = None
        if chosen.inputs and crosses:
            inputs = await self._fetch_inputs(source, own, scope)
        worker = await self._turn.pool.get(picked.home, scope, picked.selected)
        self._reply.provider = worker.confinement.provider
        returns = (crosses or scope.profile.state == "fork") and not self._cell.fork
        outputs = await self._run_in(worker, scope, inputs, returns)
        if outputs:
            receiving = self._scope(own)
            worker = await self._turn.pool.get(source, receiving, own)
            async with self._turn.visit(worker, receiving):
                await self._turn.absorb(worker, outputs, "out=")

    async def _fetch_inputs(
        self, source: WorkerKey, own: choice.Resolve, receiver: ProfileScope
    ) -> EncodedVariables:
        sending = self._scope(own)
        worker = await self._turn.pool.get(source, sending, own)
        codec = "pickle" if within(receiver.profile, sending.profile) else "data"
        async with self._turn.visit(worker, sending, changes=False):
            return (await self._turn.export(worker, self._selector.inputs, codec, "in="))[0]

    async def _run_in(
        self, worker: Worker, scope: ProfileScope, inputs: EncodedVariables | None, returns: bool
    ) -> EncodedVariables | None:
        turn, profile = self._turn, scope.profile
        is_fork = profile.state == "fork" or self._cell.fork
        worker.wants_copy = is_fork or profile.checkpoint
        async with (
            turn.visit_fork(worker, scope)
            if is_fork
            else turn.visit(worker, scope, checkpoint=profile.checkpoint)
        ):
            await self._bind_tools(worker, scope)
            for variables in filter(None, (self._cell.given, inputs)):
                await turn.absorb(worker, variables, "in=")
            await self._execute(worker, scope, is_fork)
            is_ok = self._reply.content["status"] == "ok" and not scope.spent_budget
            if self._selector.outputs and returns and is_ok:
                return (await turn.export(worker, self._selector.outputs, "data", "out="))[0]
        return None

    async def _bind_tools(self, worker: Worker, scope: ProfileScope) -> None:
        tools = self._services.tools.open_to(scope.profile.name, scope.pin)
        if tools and tools != worker.process.tools:
            await self._turn.request(worker, {"op": "tools", "tools": tools})
            worker.process.tools = tools

    async def _execute(self, worker: Worker, scope: ProfileScope, is_fork: bool) -> None:
        call, request = self._cell.call, self._request() | {"is_fork": is_fork}
        worker.confinement.begin_cell()
        try:
            reply = await self._turn.request(worker, request, call.buffers if call else ())
        finally:
            usage = self._reply.usage
            usage["cpu_time"], usage["peak_memory"] = worker.confinement.usage()
        self._take_reply(worker, scope, reply)
        if worker.timed_out and reply.message["content"].get("left_threads"):
            worker.lose("was killed, because the cell's threads outlived its time")
            raise worker.process.lost or WorkerLost()
        if (spent := scope.spent_budget) and spent.target != "max-output":
            await worker.confinement.kill_started()

    def _request(self) -> Message:
        cell, call, chosen = self._cell, self._cell.call, self._selector
        given = cell.given.names or () if cell.given else ()
        return {
            "op": "execute",
            "message": {"header": self._origin.header, "content": {"code": cell.source}},
            "source": cell.source,
            "body": None if chosen.name is None else chosen.body,
            "skipped_lines": chosen.skipped_lines,
            "inputs": [*chosen.inputs, *given],
            "required": chosen.inputs,
            "count": self._count,
            "silent": cell.silent,
            "store_history": cell.store_history and not cell.silent,
            "user_expressions": dict(cell.user_expressions),
            "allow_stdin": self._origin.read_line is not None,
            "cell_id": cell.cell_id,
            "call": call and {k: getattr(call, k) for k in ("name", "arguments", "is_carried")},
            "want_value": cell.want_value,
        }

    def _take_reply(self, worker: Worker, scope: ProfileScope, frame: Frame) -> None:
        said, reply = frame.message["content"], self._reply
        if said.get("failed"):
            raise CellError(text_of(said.get("ename"), 100), text_of(said.get("evalue"), 10_000))
        content = {
            "status": "ok",
            **{key: said.get(key) for key in ("user_expressions", "payload")},
        }
        if said.get("status") != "ok":
            content |= _error_in(said, scope.quota.longest_error)
        reply.content = worker.filter_reply("execute_reply", content)
        if isinstance(bases := said.get("bases"), list):
            reply.bases = [text_of(name, 100) for name in bases[:10]]
        self.next_count = said.get("next_count")
        if type(said.get("iterations")) is int and 0 <= said["iterations"] < 2**63:
            reply.usage["iterations"] = said["iterations"]
        if self._cell.want_value and "value" in said:
            reply.value = EncodedVariables("data", None, said["value"], frame.buffers)
        elif "value_problem" in said:
            reply.value_problem = text_of(said["value_problem"], 1000)
        if said.get("ename") == "MemoryError" and scope.profile.limits.memory:
            rule = raised_limit(scope.profile, "max-memory")
            scope.deny("budget", "exceed", "max-memory", rule)

    def _conclude(self, failure: CellError | None) -> None:
        """A spent budget or a failure of the host's gives an error output and an error reply."""
        content = self._reply.content
        spent = self._spent_budget()
        if spent and not self._has_shown(spent, failure):
            message = f"{spent.message}. {failure}" if failure else spent.message
            failure = CellError(BUDGET_ERROR, message)
        if failure:
            shown = error_content(failure)
            self._origin.publish("error", shown, {}, ())
            self._reply.value, self._reply.bases = None, ()
            self._reply.content = {
                "status": "error",
                "user_expressions": {},
                "payload": content.get("payload", []),
                **shown,
            }

    def _spent_budget(self) -> Denial | None:
        return next(filter(None, (a.spent_budget for a in self._scopes)), None)

    def _has_shown(self, spent: Denial, failure: CellError | None) -> bool:
        """Whether the worker's own error says enough about the budget."""
        content = self._reply.content
        ename = content.get("ename")
        if failure or not any(ename and a.shown_error == ename for a in self._scopes):
            return False
        return spent.target == "max-output" or spent.target in content["evalue"]


def _error_in(said: Message, limit: int) -> Message:
    """The reply repeats the error output, so it is no way round `max-output`."""
    lines = said.get("traceback")
    lines = [text_of(line, limit) for line in lines] if isinstance(lines, list) else []
    return {
        "status": "error",
        "ename": text_of(said.get("ename"), 1000),
        "evalue": text_of(said.get("evalue"), limit),
        "traceback": lines if sum(map(len, lines)) + len(lines) <= limit else [],
    }
