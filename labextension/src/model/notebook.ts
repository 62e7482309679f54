import { Cell, isCodeCellModel } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { DENIAL_MIME_TYPE, Denial, Scope } from './protocol';
import { Runs } from './runs';
import { Sandbox, isAcceptable } from './sandbox';
import { Settings } from './settings';

/** One open notebook with its sandbox: what the views show, and what they do to its cells. */
export class SandboxedNotebook {
  constructor(
    readonly panel: NotebookPanel,
    readonly settings: Settings
  ) {
    this.sandbox = new Sandbox(panel.sessionContext);
    this.runs = new Runs(panel.sessionContext);
    const announce = () => this.changed.emit();
    this.sandbox.changed.connect(announce, this);
    settings.changed.connect(announce, this);
  }

  readonly sandbox: Sandbox;
  readonly runs: Runs;
  readonly changed = new Signal<this, void>(this);

  cellAround(node: Node): Cell | undefined {
    return this.panel.content.widgets.find(cell => cell.node.contains(node));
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

  private shownIds(cell: Cell): string[] {
    if (!isCodeCellModel(cell.model)) {
      return [];
    }
    const { outputs } = cell.model;
    const ids = Array.from({ length: outputs.length }, (_, index) =>
      claimed(outputs.get(index).data[DENIAL_MIME_TYPE], 'id')
    );
    return [...new Set(ids.filter(Boolean))];
  }

  /** Accept denials, then run their cell again if it has ended and nothing else holds it back. */
  async allow(denials: Denial[], scope: Scope, cell?: Cell, folder = false): Promise<void> {
    const ended =
      cell &&
      !this.runs.isRunning(cell.model.id) &&
      denials.every(each => each.status !== 'held') &&
      denials.some(each => each.display !== 'kept');
    for (const { id } of denials) {
      await this.sandbox.request('accept', { id, scope, folder });
    }
    if (ended && this.settings.values.runAgain) {
      const remaining = await this.sandbox.lookUp(this.denialIds(cell));
      if (!remaining.some(each => isAcceptable(each) && !each.notice)) {
        this.run(cell);
      }
    }
  }

  run(cell: Cell): void {
    const { content, sessionContext } = this.panel;
    const index = content.widgets.indexOf(cell);
    if (index >= 0) {
      content.deselectAll();
      content.activeCellIndex = index;
      // The card that has the focus is about to be cleared.
      cell.node.focus({ preventScroll: true });
      void NotebookActions.run(content, sessionContext);
    }
  }

  dispose(): void {
    this.sandbox.dispose();
    this.runs.dispose();
    Signal.clearData(this);
  }
}

/** A text field of an output's data, which a notebook's author may have given any shape. */
export function claimed(data: unknown, field: 'id' | 'message'): string {
  const value = (data as Record<string, unknown> | null | undefined)?.[field];
  return typeof value === 'string' ? value.slice(0, field === 'id' ? 128 : 4096) : '';
}
