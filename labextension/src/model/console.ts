import { Cell } from '@jupyterlab/cells';
import { ConsolePanel } from '@jupyterlab/console';

import { Settings } from './settings';
import { SandboxedTab } from './tab';

export class SandboxedConsole extends SandboxedTab {
  constructor(
    readonly panel: ConsolePanel,
    settings: Settings
  ) {
    super(panel, panel.sessionContext, settings);
  }

  get cells(): readonly Cell[] {
    return [...this.panel.console.cells];
  }

  focus(): void {
    this.panel.console.promptCell?.editor?.focus();
  }

  /** The prompt stays where it is, however the rest scrolls. */
  protected get isTyping(): boolean {
    return false;
  }
}
