import { Cell } from '@jupyterlab/cells';
import { MenuSvg } from '@jupyterlab/ui-components';
import { CommandRegistry } from '@lumino/commands';

import { Sandbox } from '../model/sandbox';
import { fitsSelector, selectedProfile, selectorEdit } from '../model/selector';
import { visibleString } from './text';

/** Open the menu of profiles under a cell's badge. Choosing one writes the `%%sandbox` line. */
export function openPicker(sandbox: Sandbox, cell: Cell): void {
  const { description } = sandbox;
  if (!description) {
    return;
  }
  // A registry of its own: a link in an output can reach the application's commands.
  const commands = new CommandRegistry();
  const menu = new MenuSvg({ commands });
  const text = cell.model.sharedModel;
  const add = (name: string | null, label: string) => {
    const command = `choose:${menu.items.length}`;
    commands.addCommand(command, {
      label: visibleString(label),
      isToggled: () => selectedProfile(text.getSource()) === name,
      execute: () => {
        const edit = selectorEdit(text.getSource(), name);
        text.updateSource(edit.start, edit.end, edit.text);
      }
    });
    menu.addItem({ command });
  };
  add(null, `Default (${description.default ?? 'unknown'})`);
  menu.addItem({ type: 'separator' });
  for (const { name, selectable } of description.profiles) {
    if (fitsSelector(name)) {
      add(name, selectable ? name : `${name} (needs approval)`);
    }
  }
  menu.addClass('pysb-picker');
  menu.aboutToClose.connect(() => {
    cell.node.focus({ preventScroll: true });
    setTimeout(() => menu.dispose()); // After the chosen command has run.
  });
  const anchor = (cell.node.querySelector('.pysb-badge') ?? cell.node).getBoundingClientRect();
  menu.open(anchor.right, anchor.bottom, { horizontalAlignment: 'right' });
}
