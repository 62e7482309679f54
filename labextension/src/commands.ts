import { ICommandPalette, showErrorMessage } from '@jupyterlab/apputils';
import { CommandRegistry } from '@lumino/commands';

import { SandboxedNotebook } from './model/notebook';
import { reasonOf } from './views/controls';
import { CurrentNotebook } from './views/current';
import { reviewDenials, toggleLearning } from './views/dialogs';
import { openPicker } from './views/picker';
import { visibleString } from './views/text';
import { reviewTrust } from './views/trust';

const SHOW_PANEL = 'pysb:show-panel';

interface NotebookCommand {
  label: (notebook?: SandboxedNotebook) => string;
  applies: (notebook: SandboxedNotebook) => boolean;
  run: (notebook: SandboxedNotebook) => unknown;
}

/** None takes arguments, and none widens the sandbox without asking: see views/dialogs. */
const NOTEBOOK_COMMANDS: Record<string, NotebookCommand> = {
  'pysb:allow': {
    label: () => "Allow This Cell's Denials…",
    applies: notebook => {
      const cell = notebook.panel.content.activeCell;
      return !!cell && notebook.denialIds(cell).length > 0;
    },
    run: notebook => {
      const cell = notebook.panel.content.activeCell;
      return cell && reviewDenials(notebook, cell);
    }
  },
  'pysb:refuse': {
    label: () => 'Refuse the Waiting Calls',
    applies: ({ sandbox }) => !!sandbox.description?.held.length,
    run: ({ sandbox }) =>
      Promise.all((sandbox.description?.held ?? []).map(id => sandbox.request('refuse', { id })))
  },
  'pysb:choose-profile': {
    label: () => "Choose This Cell's Profile…",
    applies: ({ panel }) => panel.content.activeCell?.model.type === 'code',
    run: ({ panel: { content }, sandbox }) =>
      content.activeCell && openPicker(sandbox, content.activeCell)
  },
  'pysb:learn': {
    label: notebook =>
      notebook?.sandbox.description?.learning ? 'Stop Learning Rules' : 'Start Learning Rules…',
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
  current: CurrentNotebook,
  openPanel: () => void
): void {
  commands.addCommand(SHOW_PANEL, { label: 'Show the Sandbox Panel', execute: openPanel });
  for (const [id, { label, applies, run }] of Object.entries(NOTEBOOK_COMMANDS)) {
    const target = () => {
      const notebook = current.get();
      return notebook?.sandbox.description && applies(notebook) ? notebook : undefined;
    };
    commands.addCommand(id, {
      label: () => label(current.get()),
      isEnabled: () => !!target(),
      execute: async () => {
        const notebook = target();
        try {
          await (notebook && run(notebook));
        } catch (error) {
          await showErrorMessage('Sandbox', visibleString(reasonOf(error)));
        }
      }
    });
  }
  for (const command of [SHOW_PANEL, ...Object.keys(NOTEBOOK_COMMANDS)]) {
    palette?.addItem({ command, category: 'Sandbox' });
  }
}
