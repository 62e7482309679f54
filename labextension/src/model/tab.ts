import { ISessionContext, MainAreaWidget } from '@jupyterlab/apputils';
import { Cell, isCodeCellModel } from '@jupyterlab/cells';
import { Signal } from '@lumino/signaling';

import { DENIAL_MIME_TYPE, Denial, Scope } from './protocol';
import { Runs } from './runs';
import { Sandbox, isAcceptable } from './sandbox';
import { Settings } from './settings';

const SETTLING_MILLISECONDS = 150;

/** A denial, with the index of the choice that a person made. */
export interface Answer {
  denial: Denial;
  choice: number;
}

/** A notebook or a console with its sandbox: what the views show, and what they do to its cells. */
export abstract class SandboxedTab {
  constructor(
    readonly widget: MainAreaWidget,
    readonly session: ISessionContext,
    readonly settings: Settings
  ) {
    this.sandbox = new Sandbox(session);
    this.runs = new Runs(session);
    const announce = () => this.changed.emit();
    this.sandbox.changed.connect(announce, this);
    settings.changed.connect(announce, this);
    this.sandbox.changed.connect(this.revealNewQuestion, this);
    this.runs.changed.connect(this.revealFailure, this);
  }

  readonly sandbox: Sandbox;
  readonly runs: Runs;
  readonly changed = new Signal<this, void>(this);

  /** The denial whose card is yet to scroll into view. */
  toReveal: string | null = null;
  /** How often a card has been sent into view. */
  reveals = 0;

  abstract get cells(): readonly Cell[];

  /** Give the keyboard back to the cells. */
  abstract focus(): void;

  /** Absent where a cell cannot be run a second time. */
  run?(cells: Cell[]): void;

  /** Scrolling would get in the person's way. */
  protected abstract get isTyping(): boolean;

  protected bringIntoPage?(cell: Cell): void;

  get name(): string {
    return this.widget.title.label;
  }

  cellAround(node: Node): Cell | undefined {
    return this.cells.find(cell => cell.node.contains(node));
  }

  /** The ids of a cell's denials. Only the kernel can say what they stand for. */
  denialIds(cell: Cell): string[] {
    return [...this.shownIds(cell), ...this.unshownIds(cell)];
  }

  /** Those of its last run that have no card: a widget captured them, or the server dropped them. */
  unshownIds(cell: Cell): string[] {
    const ids = this.runs.report(cell.model.id)?.denials.map(denial => denial.id) ?? [];
    const shown = new Set(ids.length ? this.shownIds(cell) : []);
    return ids.filter(id => !shown.has(id));
  }

  shownIds(cell: Cell): string[] {
    if (!isCodeCellModel(cell.model)) {
      return [];
    }
    const { outputs } = cell.model;
    const ids = Array.from({ length: outputs.length }, (_, index) =>
      claimed(outputs.get(index).data[DENIAL_MIME_TYPE], 'id')
    );
    return [...new Set(ids.filter(Boolean))];
  }

  /** Scroll to a denial's card. False if no cell has it. */
  reveal(id: string): boolean {
    const cell = this.cells.find(each => this.shownIds(each).includes(id));
    if (cell) {
      this.toReveal = id;
      this.reveals++;
      this.bringIntoPage?.(cell);
      this.changed.emit();
    }
    return !!cell;
  }

  /**
   * What accepting may run: the very cell that met these denials, and those that Run All then
   * skipped, as far as each still has the text that the person ran.
   */
  toRunAgain(cell: Cell | undefined, denials: Denial[]): Cell[] {
    const run = cell && this.runs.last(cell.model.id);
    const met = new Set(run?.report?.denials.map(denial => denial.id));
    const repeats = (denial: Denial) =>
      met.has(denial.id) && denial.status !== 'held' && denial.kind !== 'budget';
    if (!this.run || !run || !denials.every(repeats) || denials.every(d => d.display === 'kept')) {
      return [];
    }
    const cells: Cell[] = [];
    for (const each of [run, ...run.skipped]) {
      const found = this.cells.find(({ model }) => model.id === each.cellId);
      if (found?.model.sharedModel.getSource() !== each.code) {
        break;
      }
      if (this.runs.last(each.cellId) === each) {
        cells.push(found);
      }
    }
    return cells;
  }

  /** Accept denials, then run their cell again if it has ended and nothing else holds it back. */
  async allow(answers: Answer[], scope: Scope, cell?: Cell): Promise<void> {
    const denials = answers.map(answer => answer.denial);
    for (const [index, { denial, choice }] of answers.entries()) {
      // An earlier answer may have settled this denial too.
      if (index === 0 || isAcceptable((await this.sandbox.lookUp([denial.id]))[0])) {
        await this.sandbox.request('accept', { id: denial.id, scope, choice });
      }
    }
    if (cell && this.settings.values.runAgain && this.toRunAgain(cell, denials).length) {
      const remaining = await this.sandbox.lookUp(this.denialIds(cell));
      const cells = this.toRunAgain(cell, denials); // It may have been edited meanwhile.
      if (cells.length && !remaining.some(each => isAcceptable(each) && !each.notice)) {
        this.run?.(cells);
      }
    }
  }

  /** Let each of these calls fail that is still held. */
  async refuse(ids: string[]): Promise<void> {
    for (const id of ids) {
      // A refusal is remembered, and so may settle the next call too.
      const [denial] = await this.sandbox.lookUp([id]);
      if (denial?.status === 'held') {
        await this.sandbox.request('refuse', { id });
      }
    }
  }

  dispose(): void {
    this.sandbox.dispose();
    this.runs.dispose();
    Signal.clearData(this);
  }

  private revealNewQuestion(): void {
    const card = this.sandbox.questions[0]?.card;
    if (card && card !== this.lastQuestion && (this.isTyping || this.reveal(card))) {
      this.lastQuestion = card;
    }
  }

  /** A long traceback would otherwise push the card out of view. */
  private revealFailure(_: unknown, cellId: string | null): void {
    const run = cellId ? this.runs.last(cellId) : undefined;
    const denials = run?.failed && !run.skipped.length ? (run.report?.denials ?? []) : [];
    const last = denials.filter(denial => !denial.notice).at(-1);
    if (last && !this.isTyping) {
      // The reply may overtake the cell's outputs.
      setTimeout(
        () => this.reveal(this.sandbox.denial(last.id)?.card ?? last.id),
        SETTLING_MILLISECONDS
      );
    }
  }

  private lastQuestion = '';
}

/** A text field of an output's data, which a notebook's author may have given any shape. */
export function claimed(data: unknown, field: 'id' | 'message'): string {
  const value = (data as Record<string, unknown> | null | undefined)?.[field];
  return typeof value === 'string' ? value.slice(0, field === 'id' ? 128 : 4096) : '';
}
