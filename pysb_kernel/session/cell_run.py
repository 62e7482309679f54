"""The one path that runs a cell: plan it, carry out the plan, and build the reply."""

import time

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.denial import Denial
from pysb_kernel.policy.exposure import READ
from pysb_kernel.session.failures import EXPECTED, as_cell_error, error_content
from pysb_kernel.session.limits import raised_limit
from pysb_kernel.session.plan import NeedsSource, Plan, key_of, make_plan, needs_source
from pysb_kernel.session.pool import WorkerKey
from pysb_kernel.session.requests import Cell, CellError, CellReply, EncodedVariables, Requester
from pysb_kernel.session.scope import ProfileScope, Purpose, Resolve
from pysb_kernel.session.services import Services
from pysb_kernel.session.steps import unique
from pysb_kernel.session.timeline import Timeline
from pysb_kernel.session.turn import Copy, Turn
from pysb_kernel.session.worker import Worker
from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.wire.messages import text_of

BUDGET_ERROR = "BudgetExceeded"


class CellRun:
    def __init__(
        self,
        services: Services,
        timeline: Timeline,
        turn: Turn,
        cell: Cell,
        requester: Requester,
        count: int,
    ):
        self.next_count: object = None  # as the worker has it, after cells that ran other cells
        self._services = services
        self._timeline = timeline
        self._turn = turn
        self._cell = cell
        self._requester = requester
        self._count = count
        self._recorded: tuple[Worker, ProfileScope] | None = None
        self._scopes: list[ProfileScope] = []
        self._reply = CellReply({}, None, None, [], {})

    async def perform(self) -> CellReply:
        start, reply = time.perf_counter(), self._reply
        failure = None
        try:
            await self._run()
        except EXPECTED as error:
            failure = as_cell_error(error)
        finally:
            await self._end_step()
        if failure and failure.ename == "WorkerDied" and reply.step and reply.changes:
            failure = CellError(failure.ename, f"{failure} Undo this cell to take those back too.")
        for scope in self._scopes:
            scope.finish()
            scope.report_losses()
            reply.denials += scope.denials.standing
        if self._services.log.failure and self._scopes:
            self._warn(self._scopes[-1])
        self._conclude(failure)
        reply.usage = {
            "wall_time": time.perf_counter() - start,
            "waiting_time": sum(scope.deadline.waited for scope in self._scopes),
            "cpu_time": None,
            "peak_memory": None,
            "iterations": None,
            "output": sum(scope.quota.shown + scope.quota.cut for scope in self._scopes),
            "limits": {},
        } | reply.usage
        return reply

    def _scope(self, resolve: Resolve, purpose: Purpose) -> ProfileScope:
        scope = ProfileScope(self._services, self._requester, resolve, purpose)
        self._scopes.append(scope)
        return scope

    def _warn(self, scope: ProfileScope) -> None:
        for warning in self._services.new_warnings():
            scope.say(warning)

    async def _run(self) -> None:
        cell, turn, reply = self._cell, self._turn, self._reply
        self._services.resolver.refresh()
        base = self._scope(self._services.base_profile(cell.profile), Purpose(key_of(cell)))
        if cell.carries_function and needs_source(base.profile.language):
            raise NeedsSource
        reply.profile = base.profile.name
        self._warn(base)
        plan = await make_plan(turn, base, cell, self._count)
        scope = self._scope(plan.profile, plan.purpose)
        reply.profile, reply.usage["limits"] = scope.profile.name, plan.limits

        inputs = await self._fetch_inputs(plan, base, scope) if plan.inputs else None
        worker = await turn.pool.get(plan.worker, scope, plan.resting_profile)
        reply.provider = worker.confinement.provider
        await self._begin_step(plan, worker, scope, base)
        async with turn.visit(worker, scope, plan.copy):
            await self._bind_tools(worker, scope)
            for variables in filter(None, (cell.given, inputs)):
                await turn.absorb(worker, variables, "in=")
            await self._execute(plan, worker, scope)
            if not plan.outputs or reply.content["status"] != "ok" or scope.denials.spent_budget:
                return
            outputs, _ = await turn.export(worker, plan.outputs, "data", "out=")
        worker, receiving = await self._base_worker(base)
        async with turn.visit(worker, receiving, Copy.NONE):
            await turn.absorb(worker, outputs, "out=")

    async def _begin_step(
        self, plan: Plan, worker: Worker, scope: ProfileScope, base: ProfileScope
    ) -> None:
        timeline, turn, copies = self._timeline, self._turn, worker.copies
        if worker in turn.forks:
            return  # The grader's copy, with all that it writes, is thrown away.
        profiles = (scope.profile, base.profile)
        step = turn.step = timeline.begin(self._cell, self._requester, self._count, profiles)
        copies.serve_undo = bool(step) or (copies.serve_undo and timeline.depth > 0)
        copies.wanted = plan.copy is not Copy.NONE or copies.serve_undo
        worker.take_effects()
        keep = bool(timeline.depth or timeline.marks)
        label = f"[{step.count}] {step.line}" if step else ""
        position = await timeline.journal.begin(keep=keep, label=label)
        self._recorded = worker, scope
        if step:
            step.files_before = position

    async def _end_step(self) -> None:
        step, self._turn.step = self._turn.step, None
        if not self._recorded:
            return
        worker, scope = self._recorded
        files = await self._timeline.journal.end(
            worker.confinement, lambda path: scope.profile.files.access(path).level >= READ
        )
        self._reply.changes = files.changes
        if step:
            step.files_after, step.changes = files.position, files.changes
            effects = (effect for worker in self._turn.pool for effect in worker.take_effects())
            step.effects = unique([*effects, *(e for one in self._scopes for e in one.effects)])
            self._timeline.add(step)
            self._reply.step = step.id

    async def _base_worker(self, base: ProfileScope) -> tuple[Worker, ProfileScope]:
        """The other end of in= and out=. Each crossing has a scope, and so a budget, of its own."""
        scope = self._scope(base.resolve, base.purpose)
        return await self._turn.pool.get(WorkerKey.of(base.profile), scope, base.resolve), scope

    async def _fetch_inputs(
        self, plan: Plan, base: ProfileScope, receiver: ProfileScope
    ) -> EncodedVariables:
        worker, sending = await self._base_worker(base)
        codec = "pickle" if within(receiver.profile, sending.profile) else "data"
        async with self._turn.visit(worker, sending, Copy.KEEP):
            return (await self._turn.export(worker, plan.inputs, codec, "in="))[0]

    async def _bind_tools(self, worker: Worker, scope: ProfileScope) -> None:
        tools = self._services.tools.open_to(scope.profile.name, scope.purpose.pin)
        if tools and tools != worker.process.tools:
            await self._turn.request(worker, {"op": "tools", "tools": tools})
            worker.process.tools = tools

    async def _execute(self, plan: Plan, worker: Worker, scope: ProfileScope) -> None:
        call, request = self._cell.call, self._request(plan)
        worker.confinement.begin_cell()
        worker.time_limit = plan.time_limit
        try:
            reply = await self._turn.request(worker, request, call.buffers if call else ())
        finally:
            worker.time_limit = None
            usage = self._reply.usage
            usage["cpu_time"], usage["peak_memory"] = worker.confinement.usage()
        self._take_reply(worker, scope, reply)
        if (spent := scope.denials.spent_budget) and spent.target != "max-output":
            await worker.confinement.kill_started()

    def _request(self, plan: Plan) -> Message:
        cell, call, chosen = self._cell, self._cell.call, plan.selector
        given = cell.given.names or () if cell.given else ()
        return {
            "op": "execute",
            "message": {
                "header": self._requester.header,
                "metadata": self._requester.metadata,
                "content": {"code": cell.source},
            },
            "source": cell.source,
            "body": chosen.body if chosen.skipped_lines else None,
            "skipped_lines": chosen.skipped_lines,
            "inputs": [*chosen.inputs, *given],
            "required": chosen.inputs,
            "count": self._count,
            "silent": cell.silent,
            "store_history": cell.store_history and not cell.silent,
            "user_expressions": dict(cell.user_expressions),
            "allow_stdin": self._requester.read_line is not None,
            "cell_id": cell.cell_id,
            "call": call and {k: getattr(call, k) for k in ("name", "arguments", "is_carried")},
            "is_fork": plan.copy is Copy.FORK,
            "want_value": cell.want_value,
            # A program's session has no console to close, so there `exit()` only ends the cell.
            "may_exit": self._requester.outlives_reply,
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
            content |= error_in(said, scope.quota.longest_error)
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
            self._requester.publish("error", shown, {}, ())
            self._reply.value, self._reply.bases = None, ()
            self._reply.content = {
                "status": "error",
                "user_expressions": {},
                "payload": content.get("payload", []),
                **shown,
            }

    def _spent_budget(self) -> Denial | None:
        return next(filter(None, (scope.denials.spent_budget for scope in self._scopes)), None)

    def _has_shown(self, spent: Denial, failure: CellError | None) -> bool:
        """Whether the worker's own error says enough about the budget."""
        content = self._reply.content
        ename = content.get("ename")
        if failure or not any(ename and scope.shown_error == ename for scope in self._scopes):
            return False
        return spent.target == "max-output" or spent.target in content["evalue"]


def error_in(said: Message, limit: int) -> Message:
    """The reply repeats the error output, so it is no way round `max-output`."""
    lines = said.get("traceback")
    lines = [text_of(line, limit) for line in lines] if isinstance(lines, list) else []
    return {
        "status": "error",
        "ename": text_of(said.get("ename"), 1000),
        "evalue": text_of(said.get("evalue"), limit),
        "traceback": lines if sum(map(len, lines)) + len(lines) <= limit else [],
    }
