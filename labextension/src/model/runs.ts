import { ISessionContext } from '@jupyterlab/apputils';
import { Kernel, KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { CellReport } from './protocol';

/** Which cells are running, and the host's report on the last run of each. */
export class Runs {
  constructor(session: ISessionContext) {
    const listen = () => {
      this.running.clear();
      session.session?.kernel?.anyMessage.connect(this.onMessage, this);
    };
    session.kernelChanged.connect(listen, this);
    session.statusChanged.connect(this.onStatus, this);
    listen();
  }

  /** Gives the id of the cell that started or ended, or null for all. */
  readonly changed = new Signal<this, string | null>(this);

  isRunning(cellId: string): boolean {
    return [...this.running.values()].includes(cellId);
  }

  report(cellId: string): CellReport | undefined {
    return this.reports.get(cellId);
  }

  dispose(): void {
    Signal.clearData(this);
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting' || status === 'dead') {
      this.running.clear();
      this.changed.emit(null);
    }
  }

  private onMessage(_: unknown, { msg }: Kernel.IAnyMessageArgs): void {
    const { cellId, pysb } = msg.metadata as { cellId?: string; pysb?: CellReport };
    if (msg.header.msg_type === 'execute_request' && cellId) {
      this.running.set(msg.header.msg_id, cellId);
      this.reports.delete(cellId);
      this.changed.emit(cellId);
    } else if (KernelMessage.isExecuteReplyMsg(msg)) {
      const finished = this.running.get(msg.parent_header.msg_id);
      this.running.delete(msg.parent_header.msg_id);
      if (finished && pysb) {
        this.reports.set(finished, pysb);
      }
      if (finished) {
        this.changed.emit(finished);
      }
    }
  }

  /** Cell ids, by the id of their execute_request. */
  private readonly running = new Map<string, string>();
  private readonly reports = new Map<string, CellReport>();
}
