import { ICommandPalette, showErrorMessage } from '@jupyterlab/apputils';
import { Cell } from '@jupyterlab/cells';
import { CommandRegistry } from '@lumino/commands';

import { SandboxedNotebook } from './model/notebook';
import { SandboxedTab } from './model/tab';
import { UNDO_COMMANDS } from './undo';
import { reasonOf } from './views/controls';
import { CurrentTab } from './views/current';
import { reviewDenials, toggleLearning } from './views/dialogs';
import { openPicker } from './views/picker';
import { visibleString } from './views/text';
import { reviewTrust } from './views/trust';

const SHOW_PANEL = 'pysb:show-panel';

interface TabCommand {
  label: (tab?: SandboxedTab) => string;
  applies: (tab: SandboxedTab) => boolean;
  run: (tab: SandboxedTab) => unknown;
}

/** None takes arguments, and none widens the sandbox without asking: see views/dialogs. */
const TAB_COMMANDS: Record<string, TabCommand> = {
  ...UNDO_COMMANDS,
  'pysb:allow': {
    label: () => "Allow This Cell's Denials…",
    applies: tab => {
      const cell = activeCell(tab);
      return !!cell && tab.denialIds(cell).length > 0;
    },
    run: tab => reviewDenials(tab, activeCell(tab))
  },
  'pysb:refuse': {
    label: () => 'Refuse the Waiting Calls',
    applies: ({ sandbox }) => !!sandbox.description?.held.length,
    run: tab => tab.refuse(tab.sandbox.description?.held ?? [])
  },
  'pysb:choose-profile': {
    label: () => "Choose This Cell's Profile…",
    applies: tab => tab instanceof SandboxedNotebook && activeCell(tab)?.model.type === 'code',
    run: tab => {
      const cell = activeCell(tab);
      if (cell) {
        openPicker(tab.sandbox, cell);
      }
    }
  },
  'pysb:learn': {
    label: tab =>
      tab?.sandbox.description?.learning ? 'Stop Learning Rules' : 'Start Learning Rules…',
    applies: ({ sandbox }) => !!sandbox.description?.may_learn,
    run: ({ sandbox }) => toggleLearning(sandbox)
  },
  'pysb:trust': {
    label: () => 'Trust the Profile File…',
    applies: ({ sandbox }) => !!sandbox.description?.untrusted,
    run: ({ sandbox }) => reviewTrust(sandbox)
  }
};

export function addCommands(
  commands: CommandRegistry,
  palette: ICommandPalette | null,
  current: CurrentTab,
  openPanel: () => void
): void {
  commands.addCommand(SHOW_PANEL, { label: 'Show the Sandbox Panel', execute: openPanel });
  for (const [id, { label, applies, run }] of Object.entries(TAB_COMMANDS)) {
    const target = () => {
      const tab = current.get();
      return tab?.sandbox.description && applies(tab) ? tab : undefined;
    };
    commands.addCommand(id, {
      label: () => label(current.get()),
      isEnabled: () => !!target(),
      execute: async () => {
        const tab = target();
        try {
          await (tab && run(tab));
        } catch (error) {
          await showErrorMessage('Sandbox', visibleString(reasonOf(error)));
        }
      }
    });
  }
  for (const command of [SHOW_PANEL, ...Object.keys(TAB_COMMANDS)]) {
    palette?.addItem({ command, category: 'Sandbox' });
  }
}

/** In a console, that is the one that ran last. */
function activeCell(tab: SandboxedTab): Cell | undefined {
  return tab instanceof SandboxedNotebook
    ? (tab.panel.content.activeCell ?? undefined)
    : tab.cells.at(-1);
}
