import { InputDialog, showErrorMessage } from '@jupyterlab/apputils';
import { Cell } from '@jupyterlab/cells';
import { MenuSvg } from '@jupyterlab/ui-components';
import { CommandRegistry } from '@lumino/commands';
import { Menu } from '@lumino/widgets';

import { Sandbox } from '../model/sandbox';
import {
  LIMITS,
  Limit,
  Selector,
  fitsSelector,
  limitOf,
  readSelector,
  selectorEdit,
  withLimit
} from '../model/selector';
import { visibleString } from './text';

const OFFERS: Record<Limit, { title: string; values: string[]; form: RegExp }> = {
  timeout: {
    title: 'Time Limit',
    values: ['10s', '1m', '10m', '60m'],
    form: /^\d+(\.\d+)?(ms|s|m)$/
  },
  memory: { title: 'Memory Limit', values: ['512MB', '2GB', '8GB'], form: /^\d+(\.\d+)?[MG]i?B$/ }
};

/** Open the menu of profiles and limits under a cell's badge. It writes the `%%sandbox` line. */
export function openPicker(sandbox: Sandbox, cell: Cell): void {
  const { description } = sandbox;
  if (!description) {
    return;
  }
  // A registry of its own: a link in an output can reach the application's commands.
  const commands = new CommandRegistry();
  const text = cell.model.sharedModel;
  const now = () => readSelector(text.getSource());
  const write = (selector: Selector) => {
    const edit = selectorEdit(text.getSource(), selector, description.default ?? '');
    text.updateSource(edit.start, edit.end, edit.text);
  };
  const add = (menu: Menu, label: string, isToggled: boolean, execute: () => unknown) => {
    const command = `choose:${commands.listCommands().length}`;
    commands.addCommand(command, {
      label: visibleString(label),
      isToggled: () => isToggled,
      execute
    });
    menu.addItem({ command });
  };

  const menu = new MenuSvg({ commands });
  const addProfile = (name: string | null, label: string) =>
    add(menu, label, now().name === name, () => write({ ...now(), name }));
  addProfile(null, `Default (${description.default ?? 'unknown'})`);
  menu.addItem({ type: 'separator' });
  for (const { name, selectable } of description.profiles.filter(one => fitsSelector(one.name))) {
    addProfile(name, selectable ? name : `${name} (needs approval)`);
  }
  menu.addItem({ type: 'separator' });
  for (const limit of LIMITS) {
    const { title, values } = OFFERS[limit];
    const submenu = new MenuSvg({ commands });
    const current = limitOf(now(), limit);
    const set = (value: string | null) => write(withLimit(now(), limit, value));
    submenu.title.label = title;
    submenu.addClass('pysb-picker-limits');
    for (const value of new Set([null, ...values, current])) {
      add(submenu, value ?? "The Profile's", value === current, () => set(value));
    }
    add(submenu, 'Other…', false, () =>
      askForLimit(limit, current).then(value => value && set(value))
    );
    menu.addItem({ type: 'submenu', submenu });
  }

  menu.addClass('pysb-picker');
  menu.aboutToClose.connect(() => {
    cell.node.focus({ preventScroll: true });
    // After the chosen command has run.
    setTimeout(() =>
      [...menu.items.map(item => item.submenu), menu].forEach(one => one?.dispose())
    );
  });
  const anchor = (cell.node.querySelector('.pysb-badge') ?? cell.node).getBoundingClientRect();
  menu.open(anchor.right, anchor.bottom, { horizontalAlignment: 'right' });
}

async function askForLimit(limit: Limit, current: string | null): Promise<string | null> {
  const { title, values, form } = OFFERS[limit];
  const label = `Write a number and its unit, such as ${values.slice(0, 2).join(' or ')}.`;
  const answer = await InputDialog.getText({ title, label, text: current ?? '' });
  const value = answer.value?.replace(/\s/g, '');
  if (value && !form.test(value)) {
    await showErrorMessage(title, `The cell was not changed. ${label}`);
    return null;
  }
  return value ?? null;
}
