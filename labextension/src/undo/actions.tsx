/** Undo, redo and a stop by force, with the questions that come before them. */

import { Notification } from '@jupyterlab/apputils';
import * as React from 'react';

import { Action, Attempt } from '../views/controls';
import { ask } from '../views/dialogs';
import { Visible, counted, visibleString } from '../views/text';
import { Step, Timeline } from './timeline';

export async function undo(timeline: Timeline, step: Step): Promise<void> {
  if (step.why_not) {
    throw new Error(step.why_not);
  }
  const later = timeline.undoneWith(step).slice(1);
  if (later.length || step.lost.length) {
    const body = (
      <>
        {later.length > 0 && (
          <p>
            This also undoes {counted(later.length, 'cell')} that ran after it:{' '}
            {later.map(({ count }) => `[${count}]`).join(', ')}.
          </p>
        )}
        <Sentences texts={step.lost} />
      </>
    );
    if ((await ask(`Undo cell [${step.count}]?`, body, ['Undo'])) !== 0) {
      return;
    }
  }
  const { lost } = await timeline.restore('undo', step);
  await tellOf(lost.filter(text => !step.lost.includes(text)));
}

export async function redo(timeline: Timeline, step: Step): Promise<void> {
  await tellOf((await timeline.restore('redo', step)).lost);
}

export async function forceStop({ tab }: Timeline): Promise<void> {
  const body = (
    <p>
      The cell is killed. With undo on, the variables return to what they were before it; otherwise
      they are lost.
    </p>
  );
  if ((await ask('Stop the cell by force?', body, ['Stop'])) === 0) {
    await tab.sandbox.request('force_stop', {});
  }
}

async function tellOf(lost: string[]): Promise<void> {
  const [first, ...more] = lost;
  if (first && !more.length && first.length < 120) {
    Notification.warning(visibleString(first), { autoClose: false });
  } else if (first) {
    await ask('Not everything was put back', <Sentences texts={lost} />, []);
  }
}

function Sentences({ texts }: { texts: string[] }): React.JSX.Element {
  return (
    <ul>
      {texts.map(text => (
        <li key={text}>
          <Visible text={text} />
        </li>
      ))}
    </ul>
  );
}

/** Whichever of the two applies to a step, or else why neither does. */
export function StepAction(props: { timeline: Timeline; step: Step; attempt: Attempt }) {
  const { timeline, step, attempt } = props;
  if (!step.can_undo && !step.can_redo) {
    return step.undone ? null : (
      <span className="pysb-note" title={visibleString(step.why_not ?? '')}>
        cannot be undone
      </span>
    );
  }
  return (
    <Action
      label={step.undone ? 'Redo' : step.crashed && step.changed ? 'Undo its files' : 'Undo'}
      disabled={attempt.busy || timeline.isBusy}
      onClick={() => attempt.start(() => (step.undone ? redo : undo)(timeline, step))}
    />
  );
}
