import { ISessionContext } from '@jupyterlab/apputils';
import { Kernel, KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { CellReport } from './protocol';

/** One request of this page to run a cell. */
export interface Run {
  readonly cellId: string;
  readonly code: string;
  failed?: boolean;
  report?: CellReport;
  /** The runs that stood in the queue when this one failed, and so were dropped. */
  readonly skipped: Run[];
}

/** Which cells are running, and the last run of each. */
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
    return [...this.running.values()].some(run => run.cellId === cellId);
  }

  last(cellId: string): Run | undefined {
    return this.runs.get(cellId);
  }

  report(cellId: string): CellReport | undefined {
    return this.last(cellId)?.report;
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
      const run = { cellId, code: (msg.content as { code: string }).code, skipped: [] };
      this.running.set(msg.header.msg_id, run);
      this.runs.set(cellId, run);
      this.changed.emit(cellId);
    } else if (KernelMessage.isExecuteReplyMsg(msg)) {
      this.onReply(msg.parent_header.msg_id, msg.content.status, pysb);
    }
  }

  private onReply(requestId: string, status: string, report: CellReport | undefined): void {
    const run = this.running.get(requestId);
    this.running.delete(requestId);
    if (status !== 'aborted') {
      this.lastFailed = status === 'error' ? run : undefined;
    }
    if (!run) {
      return;
    }
    run.report = report;
    run.failed = status === 'error';
    if (status === 'aborted' && this.lastFailed) {
      this.lastFailed.skipped.push(run);
      this.changed.emit(this.lastFailed.cellId);
    }
    this.changed.emit(run.cellId);
  }

  /** By the id of their execute_request. */
  private readonly running = new Map<string, Run>();
  private readonly runs = new Map<string, Run>();
  private lastFailed: Run | undefined;
}
