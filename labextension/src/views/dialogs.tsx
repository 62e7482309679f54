/**
 * The questions that commands ask before they widen anything. A link in Markdown or in an output
 * can start any command, so a command never grants by itself, and Enter alone cancels.
 */

import { Dialog } from '@jupyterlab/apputils';
import { Cell } from '@jupyterlab/cells';
import * as React from 'react';

import { Choice } from '../model/protocol';
import { Sandbox, firstToAllow, isAcceptable } from '../model/sandbox';
import { SandboxedTab } from '../model/tab';
import { Rules } from './choices';
import { Risk } from './risk';
import { Visible, counted } from './text';
import { SCOPES, SCOPE_ORDER } from './wording';

export const LEARNING_EXPLAINED =
  'While learning, cells get what they ask for, and the rules they needed are proposed to you. ' +
  'Credentials, dotfiles and private addresses stay closed, and nothing is saved until you ' +
  'accept it. Learn only from code that you trust.';

/** The index of the chosen label, or -1. */
export async function ask(
  title: string,
  body: React.JSX.Element,
  labels: string[]
): Promise<number> {
  const dialog = new Dialog({
    title,
    body: <div className="pysb-dialog">{body}</div>,
    buttons: [Dialog.cancelButton(), ...labels.map(label => Dialog.okButton({ label }))],
    defaultButton: 0
  });
  // A dialog looks at its required fields only after some input.
  void dialog.ready.then(() => dialog.node.dispatchEvent(new Event('input')));
  const { button } = await dialog.launch();
  return labels.indexOf(button.label);
}

export async function reviewDenials(
  tab: SandboxedTab,
  cell: Cell | undefined,
  ids = cell ? tab.denialIds(cell) : []
): Promise<void> {
  const denials = (await tab.sandbox.lookUp(ids)).filter(isAcceptable);
  if (!denials.length) {
    throw new Error('This cell has no denial that can be accepted.');
  }
  const answers = denials.map(denial => ({ denial, choice: firstToAllow(denial) }));
  const items = new Map<string, React.JSX.Element>(); // Several denials may ask for one folder.
  for (const { denial, choice: index } of answers) {
    const choice = denial.choices[index] as Choice;
    const key = JSON.stringify([denial.profile, choice.rules]);
    items.set(
      key,
      <li key={key}>
        <Visible text={choice.label} /> <Rules rules={choice.rules} />{' '}
        <span className="pysb-note">
          profile <Visible text={denial.profile} />
        </span>
        <Risk denial={denial} choice={choice} />
      </li>
    );
  }
  const labels = SCOPE_ORDER.map(scope => SCOPES[scope].label);
  const list = <ul>{[...items.values()]}</ul>;
  const scope = SCOPE_ORDER[await ask(`Allow ${counted(items.size, 'rule')}?`, list, labels)];
  if (scope) {
    await tab.allow(answers, scope, cell);
  }
}

export async function toggleLearning(sandbox: Sandbox): Promise<void> {
  const on = !sandbox.description?.learning;
  if (!on || (await ask('Start learning?', <p>{LEARNING_EXPLAINED}</p>, ['Start'])) === 0) {
    await sandbox.request('learn', { on });
  }
}
