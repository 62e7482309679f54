"""A client of the kernel's debugger, and of its subshells, which speaks as JupyterLab does."""

import itertools
import textwrap

from tests.support.kernels import PATIENCE


def control(kernel, kind, **content):
    message = kernel.client.session.msg(kind, content)
    kernel.client.control_channel.send(message)
    return message["header"]["msg_id"]


def control_reply(kernel, msg_id):
    while True:
        reply = kernel.client.get_control_msg(timeout=PATIENCE)
        if reply["parent_header"]["msg_id"] == msg_id:
            return reply["content"]


class Subshell:
    def __init__(self, kernel):
        self.kernel = kernel
        self.id = control_reply(kernel, control(kernel, "create_subshell_request"))["subshell_id"]

    def send(self, kind, **content):
        message = self.kernel.client.session.msg(kind, content)
        message["header"]["subshell_id"] = self.id
        self.kernel.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def start(self, code):
        return self.send("execute_request", code=textwrap.dedent(code).lstrip("\n"))

    def run(self, code):
        return self.kernel.finish(self.start(code))


class Debugger:
    def __init__(self, kernel):
        self.kernel = kernel
        self._numbers = itertools.count(1)

    def send(self, command, **arguments):
        request = {"type": "request", "seq": next(self._numbers), "command": command}
        return control(self.kernel, "debug_request", **request, arguments=arguments)

    def ask(self, command, **arguments):
        return control_reply(self.kernel, self.send(command, **arguments))

    def body(self, command, **arguments):
        response = self.ask(command, **arguments)
        assert response["success"], response
        return response["body"]

    def attach(self):
        self.body("initialize", adapterID="python", linesStartAt1=True, pathFormat="path")
        self.body("attach")
        self.body("configurationDone")
        return self

    def break_in(self, code, *lines, **options):
        path = self.body("dumpCell", code=code)["sourcePath"]
        points = [{"line": line, **options} for line in lines]
        self.body("setBreakpoints", source={"path": path}, breakpoints=points)
        return path

    def start(self, code, *lines, **options):
        """Run a cell with breakpoints, and return its id without waiting."""
        self.break_in(code, *lines, **options)
        return self.kernel.client.execute(code, allow_stdin=False)

    def event(self, name):
        """Take the next event of that name."""
        seen = self.kernel.seen
        for index in itertools.count():
            if index == len(seen):
                seen.append(self.kernel.client.get_iopub_msg(timeout=PATIENCE))
            if seen[index]["msg_type"] == "debug_event" and seen[index]["content"]["event"] == name:
                return seen.pop(index)["content"]["body"]
        return None

    def stack(self):
        return self.body("stackTrace", threadId=1)["stackFrames"]

    def stop(self):
        """Wait for a pause, and return its innermost frame."""
        self.event("stopped")
        return self.stack()[0]

    def step(self, command):
        self.body(command, threadId=1)
        return self.stop()

    def resume(self, msg_id):
        self.body("continue", threadId=1)
        return self.kernel.finish(msg_id)

    def variables(self, frame):
        scope = self.body("scopes", frameId=frame["id"])["scopes"][0]
        listed = self.body("variables", variablesReference=scope["variablesReference"])
        return {variable["name"]: variable["value"] for variable in listed["variables"]}

    def evaluate(self, frame, expression):
        return self.ask("evaluate", expression=expression, frameId=frame["id"], context="repl")
