import { Kernel, KernelMessage } from '@jupyterlab/services';
import { JSONObject, PromiseDelegate, UUID } from '@lumino/coreutils';

import { COMM_TARGET, Operations, PROTOCOL_VERSION } from './protocol';

const FLOOD_NOTICE = 'IOPub message rate exceeded';

interface ConnectionEvents {
  changed: () => void;
  closed: () => void;
  /** Another client has restarted the kernel. */
  replaced: () => void;
}

/**
 * Requests to the host of one run of a kernel, and its answers.
 *
 * The comm's id is random and never reaches the worker, so only the host can speak on it. Plain
 * messages are used because `createComm` serves only the first notebook that shares a kernel.
 */
export class Connection {
  constructor(
    private readonly kernel: Kernel.IKernelConnection,
    private readonly events: ConnectionEvents
  ) {
    kernel.iopubMessage.connect(this.receive, this);
    void this.send('comm_open', { version: PROTOCOL_VERSION, person: true });
  }

  /** False while its first messages still wait for the kernel. */
  get isAnswered(): boolean {
    return this.host !== null;
  }

  async request<Op extends keyof Operations>(
    op: Op,
    fields: Operations[Op][0]
  ): Promise<Operations[Op][1]> {
    const request = UUID.uuid4();
    const answer = new PromiseDelegate<object>();
    const served = this.send('comm_msg', { ...fields, op, request });
    this.waiting.set(request, answer);
    // The server drops messages during a flood of output, but never the `idle` after an answer.
    void served.then(() => {
      if (this.waiting.delete(request)) {
        answer.reject(new Error("The kernel's answer was lost on the way."));
      }
    });
    return answer.promise;
  }

  close(tellTheHost: boolean): void {
    this.kernel.iopubMessage.disconnect(this.receive, this);
    if (tellTheHost && isAlive(this.kernel)) {
      void this.send('comm_close', {});
    }
    for (const answer of this.waiting.values()) {
      answer.reject(new Error('The kernel went away before it answered.'));
    }
    this.waiting.clear();
  }

  private send(
    msgType: 'comm_open' | 'comm_msg' | 'comm_close',
    data: JSONObject
  ): Promise<unknown> {
    const target = msgType === 'comm_open' ? { target_name: COMM_TARGET } : {};
    const message = KernelMessage.createMessage<KernelMessage.ICommMsgMsg<'shell'>>({
      msgType: msgType as 'comm_msg',
      channel: 'shell',
      username: this.kernel.username,
      session: this.kernel.clientId,
      content: { comm_id: this.commId, data, ...target }
    });
    // A restart rejects the future; `close` is what tells the callers.
    return this.kernel.sendShellMessage(message, false, true).done.catch(() => undefined);
  }

  private receive(_: unknown, message: KernelMessage.IIOPubMessage): void {
    if (KernelMessage.isStreamMsg(message) && message.content.text.startsWith(FLOOD_NOTICE)) {
      this.events.changed(); // A `changed` may be among what the server drops.
    }
    const { session } = message.header;
    const known = [this.host, this.kernel.clientId]; // The server speaks in the client's name.
    if (KernelMessage.isStatusMsg(message) && this.isAnswered && !known.includes(session)) {
      this.events.replaced();
      return;
    }
    if ((message.content as { comm_id?: string }).comm_id !== this.commId) {
      return;
    }
    if (!KernelMessage.isCommMsgMsg(message)) {
      this.events.closed();
      return;
    }
    this.host = session;
    const data = message.content.data as { op: string; request?: string; message?: string };
    if (data.op === 'changed') {
      this.events.changed();
      return;
    }
    const answer = this.waiting.get(data.request ?? '');
    this.waiting.delete(data.request ?? '');
    if (data.op === 'error') {
      answer?.reject(new Error(data.message));
    } else {
      answer?.resolve(data);
    }
  }

  /** The session id with which this run of the kernel signs. */
  private host: string | null = null;
  private readonly commId = UUID.uuid4();
  private readonly waiting = new Map<string, PromiseDelegate<object>>();
}

export function isAlive(kernel: Kernel.IKernelConnection): boolean {
  return !kernel.isDisposed && kernel.status !== 'dead';
}
