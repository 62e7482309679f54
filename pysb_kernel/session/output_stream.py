"""The one exit for a worker's output: counted, filtered, and coalesced as ipykernel does."""

import asyncio
import codecs
import functools
import json
import os
from collections.abc import Sequence

from pysb_kernel.output import bokeh
from pysb_kernel.output.bundles import HOST_ID_PREFIX, WIDGET_VIEW, display_id_of
from pysb_kernel.output.filter import Filtered, OutputFilter, Withheld
from pysb_kernel.output.review import TRUSTED, as_one, is_shallow
from pysb_kernel.session.requests import Requester
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.withheld import KeptDisplay
from pysb_kernel.session.withheld_widgets import CommMessage, KeptComm, KeptComms, Ticket
from pysb_kernel.wire import bundles
from pysb_kernel.wire.frames import Buffer, Frame, FrameError, Message

STREAMS = ("stdout", "stderr")
MAX_COMMS = 100_000
_BUNDLES = {"display_data", "update_display_data", "execute_result"}
_DISPLAYS = {*_BUNDLES, "error", "clear_output"}
_COMM_MESSAGES = {"comm_open", "comm_msg", "comm_close"}
_FLUSH_SECONDS = 0.2
_FLUSH_CHARACTERS = 2**20
_REMEMBERED_REQUESTERS = 256
_PIPE_BYTES = 2**20
_MAX_NAME = 256
_WIDGETS_GONE = "Some withheld widgets are no longer kept. Run the cell again to see them."


class OutputStream:
    def __init__(self, scope: ProfileScope, pipes: Sequence[int]) -> None:
        self.scope = scope
        self.comms: dict[str, str] = {}  # id to target, for the comms that this worker may use
        self._loop = asyncio.get_running_loop()
        self._filter = OutputFilter()
        self._kept_comms = KeptComms(self._emit_comm)
        # For each thing that this scope's comms lack: what waits for its denial, and those comms.
        self._comm_denials: dict[Withheld, tuple[KeptDisplay, list[Ticket]]] = {}
        self._bokeh_loader: KeptDisplay | None = None
        self._requesters: dict[str, Requester] = {}
        self._captures: dict[str, str] = {}  # Output widget to the request whose output it takes
        self._held: dict[str, tuple[Requester, list[str]]] = {}
        self._held_characters = 0
        self._timer: asyncio.TimerHandle | None = None
        self._pipes = dict(zip(STREAMS, pipes, strict=True))
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS
        }
        for name, pipe in self._pipes.items():
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self._read_pipe, name)

    def close(self) -> None:
        self.drain()
        for name in list(self._pipes):
            self._close_pipe(name)

    def _close_pipe(self, name: str) -> None:
        pipe = self._pipes.pop(name)
        self._loop.remove_reader(pipe)
        os.close(pipe)

    def switch(self, scope: ProfileScope) -> None:
        self.drain()
        self.scope = scope
        self._comm_denials = {}
        scope.flush_text = self.flush
        self.remember(scope.requester)

    def remember(self, requester: Requester) -> None:
        """Output that names this request as its parent goes to it, whichever scope is current."""
        if requester.outlives_reply:
            self._requesters[requester.header["msg_id"]] = requester
            if len(self._requesters) > _REMEMBERED_REQUESTERS:
                del self._requesters[next(iter(self._requesters))]

    def drain(self) -> None:
        """Publish all text that has been written so far."""
        for name in list(self._pipes):
            self._read_pipe(name)
        self.flush()

    def flush(self) -> None:
        for name in STREAMS:
            self._flush_stream(name)
        self._held_characters = 0
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def stream(self, message: Message) -> None:
        if message["name"] not in STREAMS:
            raise FrameError("a stream is neither stdout nor stderr")
        self._hold(self._requester(message), message["name"], message["text"])
        if message["flush"]:
            self._flush_stream(message["name"])

    def publish(self, frame: Frame, size: int) -> None:
        message = frame.message
        kind, content, lifted = message["type"], message["content"], message["lifted"]
        bundles.restore(content, lifted, frame.buffers[: len(lifted)])
        if kind == "stream":
            text = content.get("text")
            if not isinstance(text, str):
                raise FrameError("a stream has no text")
            self.stream({**message, "name": content.get("name"), "text": text, "flush": True})
        elif kind not in _DISPLAYS | _COMM_MESSAGES:
            raise FrameError("the worker tried to publish a message that only the host may send")
        elif not self.scope.quota.admit(size, is_error=kind == "error"):
            return
        elif kind in _COMM_MESSAGES:
            version = message["metadata"].get("version")
            metadata = {"version": version} if isinstance(version, str) else {}
            buffers, profile = frame.buffers[len(lifted) :], self.scope.profile
            to, cell = self._requester(message), self.scope.requester
            sent = CommMessage(kind, content, metadata, buffers, size, to, cell, profile)
            self._emit_comm(sent, profile.outputs)
        else:
            self._emit_display(kind, content, self._requester(message))

    def reply(self, kind: str, content: Message) -> Message:
        """Count and filter the parts of a reply that a browser renders."""
        quota = self.scope.quota
        for key in ("payload", "user_expressions", "data"):
            if (part := content.get(key)) and not quota.admit(len(json.dumps(part))):
                content = content | {key: None}
        filtered = self._filter.reply(self.scope.profile.outputs, kind, content)
        for shown in filtered.shown:
            self.scope.requester.publish("display_data", shown, {}, ())
        self._report(filtered)
        return filtered.content or {}

    def _emit_comm(self, sent: CommMessage, level: str) -> None:
        kind, kept_comms = sent.kind, self._kept_comms
        if kind != "comm_open" and (kept := kept_comms.get(sent.content.get("comm_id"))):
            if is_shallow(sent.content):
                kept_comms.add(kept, sent)
            return
        if not self._may_use_comm(kind, sent.content):
            return
        granted = kept_comms.granted(sent.profile)
        filtered = self._filter.message(level, kind, sent.content, sent.buffers, granted)
        if kind == "comm_open":
            kept_comms.forget(sent.comm_id)
        if filtered.content is not None:
            self._track_comm(kind, filtered.content)
            kept_comms.note_children(sent)
            self._send(sent.requester, kind, filtered.content, sent.metadata, filtered.buffers)
        elif kind == "comm_open" and filtered.withheld and is_shallow(sent.content):
            part, *rest = as_one(filtered.withheld)
            if part.rule and not rest:
                self._deny_comm(kept_comms.keep(sent, part))
                return
        self._report(filtered)

    def _deny_comm(self, kept: KeptComm) -> None:
        scope, displays = self.scope, self.scope.services.approvals.displays
        display, comms = self._comm_denials.get(kept.part, (None, []))
        if display is None or not displays.holds(display):
            display, comms = (
                KeptDisplay.of(None, None, scope.requester.publish, scope, self._filter),
                [],
            )
            display.prepare = functools.partial(self._open_kept, comms, scope)
            scope.deny_parts(display, [kept.part])
            if not display.records:
                return  # The cell has had all of its denials.
            self._comm_denials[kept.part] = display, comms
            displays.add(display)
        comms.append(kept.ticket)

    def _open_kept(self, tickets: Sequence[Ticket], scope: ProfileScope, level: str) -> None:
        if not self._kept_comms.release(tickets, level):
            scope.say(_WIDGETS_GONE)

    def _emit_display(self, kind: str, sent: Message, requester: Requester) -> None:
        level = self.scope.profile.outputs
        filtered = self._filter.message(level, kind, sent)
        if kind in _BUNDLES and self._emit_and_keep(kind, sent, filtered, requester):
            return
        if kind == "clear_output" and not self._is_captured(requester):
            self.scope.services.approvals.displays.forget_cleared(self.scope)
        if (content := filtered.content) is not None:
            if bokeh.LOADER in content.get("data", ()):
                self._bokeh_loader = None
            elif self._bokeh_loader and bokeh.PLOT in content.get("data", ()):
                self._load_bokeh(self._bokeh_loader, level)
                content = bokeh.waiting_for_library(content)
            self._send(requester, kind, content, {}, ())
        self._report(filtered)

    def _load_bokeh(self, loader: KeptDisplay, level: str) -> None:
        if level == TRUSTED and loader.level != TRUSTED:
            if self._bokeh_loader is loader:
                self._bokeh_loader = None
            loader.show(level)

    def _emit_and_keep(
        self, kind: str, sent: Message, filtered: Filtered, requester: Requester
    ) -> bool:
        """Emit a display that accepting could complete in place. False for any other."""
        scope, own_id = self.scope, display_id_of(sent)
        displays = scope.services.approvals.displays
        if own_id == "" or str(own_id).startswith(HOST_ID_PREFIX):
            own_id = None
        replaced = None if own_id is None else displays.forget(own_id)
        data = sent.get("data") or {}
        view = data.get(WIDGET_VIEW)
        widget = self._kept_comms.get(view.get("model_id")) if isinstance(view, dict) else None
        parts = [widget.part] if widget else as_one(filtered.withheld)
        if (
            not any(part.rule for part in parts)
            or (kind == "update_display_data" and own_id is None)
            or self._is_captured(requester)  # An Output widget takes no updates.
            or not is_shallow(sent)
        ):
            return False
        if bokeh.PLOT in data:
            sent = bokeh.waiting_for_library(sent)
        display = KeptDisplay.of(sent, own_id, requester.publish, scope, self._filter)
        content = display.marked(filtered.content)
        if kind == "execute_result":
            content.setdefault("execution_count", None)
        self._send(requester, kind, content, {}, ())
        if bokeh.LOADER in data and own_id is None:
            self._bokeh_loader = display  # It has no denial: each plot's stands for it.
            return True
        if widget:
            display.prepare = functools.partial(self._open_kept, [widget.ticket], scope)
        elif bokeh.PLOT in data and self._bokeh_loader:
            # Not one that a later cell sends, of which this denial says nothing.
            display.prepare = functools.partial(self._load_bokeh, self._bokeh_loader)
        scope.deny_parts(display, parts, replaced)
        displays.add(display)
        return True

    def _send(
        self,
        to: Requester,
        kind: str,
        content: Message,
        metadata: Message,
        buffers: Sequence[Buffer],
    ) -> None:
        self.drain()  # An Output widget captures by the order of text and its own messages.
        self.scope.note_output(kind, content)
        to.publish(kind, content, metadata, buffers)

    def _is_captured(self, requester: Requester) -> bool:
        return requester.header["msg_id"] in self._captures.values()

    def _may_use_comm(self, kind: str, content: Message) -> bool:
        comm_id, target = content.get("comm_id"), content.get("target_name", "")
        if not all(isinstance(name, str) and len(name) <= _MAX_NAME for name in (comm_id, target)):
            detail = f"Its id and target must be text of at most {_MAX_NAME} characters"
            self.scope.deny("output", "display", "a comm", None, detail)
            return False
        if kind != "comm_open":
            return comm_id in self.comms
        if len(self.comms) >= MAX_COMMS:
            detail = f"{MAX_COMMS:,} widgets and other comms are open already; close some"
            self.scope.deny("output", "display", "another widget", None, detail)
            return False
        return comm_id in self.comms or not self.scope.services.comm_is_taken(str(comm_id))

    def track_comm(self, kind: str, content: Message) -> None:
        """See a client's comm message on its way to the worker."""
        self._filter.note_from_page(content)
        self._track_comm(kind, content)

    def _track_comm(self, kind: str, content: Message) -> None:
        if kind == "comm_open":
            self.comms[content["comm_id"]] = content["target_name"]
        elif kind == "comm_close":
            self.comms.pop(content["comm_id"], None)
            self._captures.pop(content["comm_id"], None)
        match content.get("data"):
            case {"state": {"msg_id": request}} if content["comm_id"] in self.comms:
                self._captures.pop(content["comm_id"], None)
                if request and isinstance(request, str) and len(request) <= _MAX_NAME:
                    self._captures[content["comm_id"]] = request

    def _report(self, filtered: Filtered) -> None:
        for part in as_one(filtered.withheld):
            self.scope.deny("output", "display", part.target, part.rule, part.detail)

    def _requester(self, message: Message) -> Requester:
        return self._requesters.get(message["parent"], self.scope.requester)

    def _read_pipe(self, name: str) -> None:
        try:
            data = os.read(self._pipes[name], _PIPE_BYTES)
        except BlockingIOError:
            return
        if data:
            self._hold(self.scope.requester, name, self._decoders[name].decode(data))
        else:
            self._close_pipe(name)

    def _hold(self, requester: Requester, name: str, text: str) -> None:
        self.scope.quota.admit_text(text, lambda fits: self._keep(requester, name, fits))

    def _keep(self, requester: Requester, name: str, text: str) -> None:
        if name in self._held and self._held[name][0] is not requester:
            self._flush_stream(name)
        self._held.setdefault(name, (requester, []))[1].append(text)
        self._held_characters += len(text)
        if self._held_characters >= _FLUSH_CHARACTERS:
            self.flush()
        elif self._timer is None:
            self._timer = self._loop.call_later(_FLUSH_SECONDS, self.flush)

    def _flush_stream(self, name: str) -> None:
        if name in self._held:
            requester, texts = self._held.pop(name)
            content = {"name": name, "text": "".join(texts)}
            filtered = self._filter.message(self.scope.profile.outputs, "stream", content, ())
            if filtered.content is not None:
                requester.publish("stream", filtered.content, {}, ())
            self._report(filtered)
            self.scope.quota.count_text_message()
