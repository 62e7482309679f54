/**
 * The questions that commands ask before they widen anything. A link in Markdown or in an output
 * can start any command, so a command never grants by itself, and Enter alone cancels.
 */

import { Dialog } from '@jupyterlab/apputils';
import { Cell } from '@jupyterlab/cells';
import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { Sandbox, isAcceptable } from '../model/sandbox';
import { Risk } from './risk';
import { Literal, Visible, counted } from './text';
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
  notebook: SandboxedNotebook,
  cell: Cell | undefined,
  ids = cell ? notebook.denialIds(cell) : []
): Promise<void> {
  const denials = (await notebook.sandbox.lookUp(ids)).filter(isAcceptable);
  if (!denials.length) {
    throw new Error('This cell has no denial that can be accepted.');
  }
  const list = (
    <ul>
      {denials.map(denial => (
        <li key={denial.id}>
          <Literal text={denial.rule ?? ''} />{' '}
          <span className="pysb-note">
            profile <Visible text={denial.profile} />
          </span>
          <Risk denial={denial} folder={false} />
        </li>
      ))}
    </ul>
  );
  const labels = SCOPE_ORDER.map(scope => SCOPES[scope].label);
  const scope = SCOPE_ORDER[await ask(`Allow ${counted(denials.length, 'rule')}?`, list, labels)];
  if (scope) {
    await notebook.allow(denials, scope, cell);
  }
}

export async function toggleLearning(sandbox: Sandbox): Promise<void> {
  const on = !sandbox.description?.learning;
  if (!on || (await ask('Start learning?', <p>{LEARNING_EXPLAINED}</p>, ['Start'])) === 0) {
    await sandbox.request('learn', { on });
  }
}
