import { Cell } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import { Settings } from './settings';
import { SandboxedTab } from './tab';

export class SandboxedNotebook extends SandboxedTab {
  constructor(
    readonly panel: NotebookPanel,
    settings: Settings
  ) {
    super(panel, panel.sessionContext, settings);
  }

  get cells(): readonly Cell[] {
    return this.panel.content.widgets;
  }

  focus(): void {
    this.panel.content.activeCell?.node.focus({ preventScroll: true });
  }

  override run(cells: Cell[]): void {
    const { content, sessionContext } = this.panel;
    const index = cells[0] ? content.widgets.indexOf(cells[0]) : -1;
    if (index >= 0) {
      content.deselectAll();
      content.activeCellIndex = index;
      this.focus(); // The card that has the focus is about to be cleared.
      cells.forEach(cell => content.select(cell));
      void NotebookActions.run(content, sessionContext);
      content.deselectAll();
    }
  }

  protected get isTyping(): boolean {
    const { mode, activeCell } = this.panel.content;
    return mode === 'edit' && !!activeCell?.model.sharedModel.getSource();
  }

  protected override bringIntoPage(cell: Cell): void {
    if (!cell.inViewport) {
      void this.panel.content.scrollToCell(cell, 'end');
    }
  }
}
