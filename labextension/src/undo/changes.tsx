/** The quiet line under a cell that changed files, and the diffs that it opens. */

import { caretRightIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { givesFocusBack, reasonOf, useAttempt, useSignal } from '../views/controls';
import { Lines, Literal, Visible, counted } from '../views/text';
import { StepAction } from './actions';
import { Change, Step, Timeline } from './timeline';

const MAX_LISTED = 500;
const MAX_OPENED = 3;

export function ChangesLine({ timeline, cellId }: { timeline: Timeline; cellId: string }) {
  const { tab } = timeline;
  useSignal(timeline.changed);
  useSignal(tab.runs.changed, cellId);
  const attempt = useAttempt();
  const [openFor, setOpenFor] = React.useState<object | number | null>(null);
  const report = tab.runs.report(cellId);
  // With undo off a cell is no step, and only its reply names the files.
  const step = report?.step === null ? undefined : timeline.lastOf(cellId);
  const count = step?.changed ?? (report?.step === null ? report.changes.length : 0);
  if (tab.runs.isRunning(cellId) || !tab.sandbox.description || !(count || step?.undone)) {
    return null;
  }
  const subject = step?.id ?? report ?? null;
  const isOpen = count > 0 && openFor === subject;
  return (
    <div className="pysb-changes" data-undone={!!step?.undone} {...givesFocusBack(tab)}>
      <div className="pysb-changes-line">
        {step?.undone && <strong className="pysb-undone-mark">Undone</strong>}
        {count > 0 && (
          <button
            type="button"
            className="pysb-disclosure"
            aria-expanded={isOpen}
            onClick={() => setOpenFor(isOpen ? null : subject)}
          >
            <caretRightIcon.react tag="span" className="pysb-icon" />
            {counted(count, 'file')} {step?.undone ? 'put back' : 'changed'}
          </button>
        )}
        {!!step?.runs_later && !step.undone && (
          <span className="pysb-runs-later">{step.runs_later} may run outside the sandbox</span>
        )}
        {step && <StepAction {...{ timeline, step, attempt }} />}
      </div>
      {attempt.failure}
      {isOpen && step && <ChangesOfStep {...{ timeline, step }} />}
      {isOpen && !step && report && (
        <ChangeList changes={report.changes.slice(0, MAX_LISTED)} count={count} folder="" />
      )}
    </div>
  );
}

/** What the kernel answers; or, meanwhile or if it fails, what to show instead. */
function useAnswer<T>(request: () => Promise<T>, key: string): [T | null, React.ReactNode] {
  const [state, setState] = React.useState<[T | null, React.ReactNode]>([null, null]);
  React.useEffect(() => {
    let isWanted = true;
    const failed = (error: unknown) => (
      <p className="pysb-failure">
        <Visible text={reasonOf(error)} />
      </p>
    );
    request().then(
      answer => isWanted && setState([answer, null]),
      (error: unknown) => isWanted && setState([null, failed(error)])
    );
    return () => void (isWanted = false);
  }, [key]);
  return state;
}

function ChangesOfStep({ timeline, step }: { timeline: Timeline; step: Step }) {
  const { sandbox } = timeline.tab;
  const request = () => sandbox.request('changes', { step: step.id });
  const [answer, instead] = useAnswer(request, `${step.id}`);
  const diff = (path: string) => sandbox.request('diff', { step: step.id, path });
  return answer ? <ChangeList {...answer} count={step.changed} diff={diff} /> : <>{instead}</>;
}

type FetchDiff = (path: string) => Promise<{ diff: string }>;

function ChangeList(props: { changes: Change[]; count: number; folder: string; diff?: FetchDiff }) {
  const { changes, count, folder, diff } = props;
  return (
    <div className="pysb-change-list">
      {changes.map(change => (
        <OneChange key={change.path} {...{ change, folder, diff }} opens={count <= MAX_OPENED} />
      ))}
      {count > changes.length && <p className="pysb-note">and {count - changes.length} more</p>}
    </div>
  );
}

function OneChange(props: { change: Change; folder: string; diff?: FetchDiff; opens: boolean }) {
  const { change, folder, diff } = props;
  const [isOpen, setOpen] = React.useState(props.opens);
  const { path, kind, runs_later: runsLater } = change;
  const isInside = !!folder && path.startsWith(`${folder}/`);
  return (
    <div className="pysb-file" data-kind={kind}>
      <button
        type="button"
        className="pysb-disclosure"
        aria-expanded={isOpen}
        disabled={!diff}
        onClick={() => setOpen(!isOpen)}
      >
        {diff && <caretRightIcon.react tag="span" className="pysb-icon" />}
        <span className="pysb-file-kind">{kind}</span>
        <Literal text={isInside ? path.slice(folder.length + 1) : path} />
        {runsLater && <span className="pysb-runs-later">{runsLater}</span>}
      </button>
      {isOpen && diff && <Diff path={path} fetchDiff={diff} />}
    </div>
  );
}

function Diff({ path, fetchDiff }: { path: string; fetchDiff: FetchDiff }) {
  const [answer, instead] = useAnswer(() => fetchDiff(path), path);
  if (!answer) {
    return <>{instead}</>;
  }
  // The row above has the name already.
  const heads = [
    `--- ${path}\n`,
    '--- /dev/null\n',
    `+++ ${path}\n`,
    '+++ /dev/null\n',
    `${path}: `
  ];
  const text = heads.reduce(
    (rest, head) => (rest.startsWith(head) ? rest.slice(head.length) : rest),
    answer.diff
  );
  return <Lines text={text.replaceAll('\t', '    ')} diff />;
}
