import { Signal } from '@lumino/signaling';

import { SandboxedTab } from '../model/tab';

export interface Change {
  path: string;
  kind: 'created' | 'modified' | 'deleted';
  /** Why a program outside the sandbox may run or follow it. */
  runs_later?: string | null;
}

/** One run of a cell. */
export interface Step {
  id: number;
  cell_id: string | null;
  count: number;
  line: string;
  /** How many files it changed, and how many of those may run later. */
  changed: number;
  runs_later: number;
  undone: boolean;
  /** Its variables went back already. Its files did not. */
  crashed: boolean;
  can_undo: boolean;
  can_redo: boolean;
  why_not: string | null;
  /** What undoing it, and the steps after it, would not take back. */
  lost: string[];
}

type Restored = { changes: Change[]; lost: string[] };

declare module '../model/protocol' {
  interface Operations {
    timeline: [object, { steps: Step[] }];
    changes: [{ step: number }, { changes: Change[]; folder: string }];
    diff: [{ step: number; path: string }, { diff: string }];
    undo: [{ step: number }, Restored];
    redo: [{ step: number }, Restored];
    force_stop: [object, object];
  }
  interface CellReport {
    changes: Change[];
    step: number | null;
  }
}

const timelines = new WeakMap<SandboxedTab, Timeline>();

/** The steps that a tab's kernel remembers. */
export class Timeline {
  static of(tab: SandboxedTab): Timeline {
    const timeline = timelines.get(tab) ?? new Timeline(tab);
    timelines.set(tab, timeline);
    return timeline;
  }

  private constructor(readonly tab: SandboxedTab) {
    tab.sandbox.changed.connect(() => void this.refresh(), this);
    tab.session.statusChanged.connect(this.onStatus, this);
  }

  readonly changed = new Signal<this, void>(this);

  /** The oldest first. */
  steps: Step[] = [];
  /** The running cell was interrupted a moment ago, and runs on. */
  isStuck = false;

  get isBusy(): boolean {
    return this.isRestoring || this.tab.cells.some(cell => this.tab.runs.isRunning(cell.model.id));
  }

  get toUndo(): Step | undefined {
    return this.steps.filter(step => !step.undone).at(-1);
  }

  get toRedo(): Step | undefined {
    return this.steps.find(step => step.can_redo);
  }

  lastOf(cellId: string): Step | undefined {
    return this.steps.filter(step => step.cell_id === cellId).at(-1);
  }

  /** Undoing a step takes the later ones along. */
  undoneWith(step: Step): Step[] {
    return this.steps
      .slice(this.steps.findIndex(({ id }) => id === step.id))
      .filter(s => !s.undone);
  }

  async restore(op: 'undo' | 'redo', step: Step): Promise<Restored> {
    this.isRestoring = true;
    this.changed.emit();
    try {
      return await this.tab.sandbox.request(op, { step: step.id });
    } finally {
      await this.refresh();
      this.isRestoring = false;
      this.changed.emit();
    }
  }

  noteInterrupt(milliseconds: number): void {
    const running = this.tab.cells.find(cell => this.tab.runs.isRunning(cell.model.id));
    const run = running && this.tab.runs.last(running.model.id);
    setTimeout(() => {
      if (run && this.tab.runs.last(run.cellId) === run && this.tab.runs.isRunning(run.cellId)) {
        this.stuckIn = run.cellId;
        this.isStuck = true;
        this.changed.emit();
      }
    }, milliseconds);
  }

  private onStatus(): void {
    if (this.isStuck && !this.tab.runs.isRunning(this.stuckIn)) {
      this.isStuck = false;
      this.changed.emit();
    }
  }

  private async refresh(): Promise<void> {
    const { sandbox } = this.tab;
    const asked = ++this.requests;
    const answer = sandbox.description && (await sandbox.request('timeline', {}).catch(() => null));
    const steps = answer?.steps ?? [];
    if (asked >= this.answered && JSON.stringify(steps) !== JSON.stringify(this.steps)) {
      this.steps = steps;
      this.changed.emit();
    }
    this.answered = Math.max(asked, this.answered);
    this.onStatus();
  }

  private isRestoring = false;
  private stuckIn = '';
  private requests = 0;
  private answered = 0;
}
