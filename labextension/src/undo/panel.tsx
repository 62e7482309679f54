/** The timeline in the side panel, and the buttons in a notebook's toolbar. */

import { showErrorMessage } from '@jupyterlab/apputils';
import { ToolbarButtonComponent, redoIcon, undoIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { SandboxedTab } from '../model/tab';
import { reasonOf, useAttempt, useSignal } from '../views/controls';
import { Literal, counted, visibleString } from '../views/text';
import { StepAction, forceStop, redo, undo } from './actions';
import { Timeline } from './timeline';

const MAX_SHOWN = 20;

function useTimeline(tab: SandboxedTab): Timeline {
  const timeline = Timeline.of(tab);
  useSignal(timeline.changed);
  useSignal(tab.runs.changed);
  return timeline;
}

export function TimelineView({ tab }: { tab: SandboxedTab }): React.JSX.Element {
  const timeline = useTimeline(tab);
  const attempt = useAttempt();
  if (!timeline.steps.length) {
    return <p className="pysb-note">Cells that can be undone appear here.</p>;
  }
  return (
    <>
      {attempt.failure}
      <ul className="pysb-timeline">
        {timeline.steps
          .slice(-MAX_SHOWN)
          .reverse()
          .map(step => (
            <li key={step.id} data-undone={step.undone}>
              <span className="pysb-note">[{step.count}]</span>
              <span className="pysb-step">
                <Literal text={step.line} />
                <span className="pysb-note">
                  {[
                    step.undone && 'undone',
                    step.crashed && 'crashed',
                    step.changed > 0 && counted(step.changed, 'file')
                  ]
                    .filter(Boolean)
                    .join(' · ')}
                </span>
              </span>
              <StepAction {...{ timeline, step, attempt }} />
            </li>
          ))}
      </ul>
    </>
  );
}

export function UndoButtons({ tab }: { tab: SandboxedTab }): React.JSX.Element | null {
  const timeline = useTimeline(tab);
  useSignal(tab.sandbox.changed);
  const { toUndo, toRedo, isBusy, isStuck } = timeline;
  const start = (work: Promise<void>) =>
    void work.catch((error: unknown) =>
      showErrorMessage('Sandbox', visibleString(reasonOf(error)))
    );
  if (!tab.sandbox.description) {
    return null;
  }
  // A second click of a double click would take back one more cell.
  const once = (event: React.MouseEvent) => event.detail > 1 && event.stopPropagation();
  return (
    <div className="pysb-undo-buttons" onClickCapture={once} onMouseDownCapture={once}>
      {isStuck && (
        <ToolbarButtonComponent
          label="Force stop"
          tooltip="The cell ignores the interrupt. Kill it, and keep the earlier variables."
          onClick={() => start(forceStop(timeline))}
        />
      )}
      <ToolbarButtonComponent
        icon={undoIcon}
        tooltip={`Undo ${toUndo ? `cell [${toUndo.count}]` : 'a cell'}: its variables and files`}
        enabled={!!toUndo && !isBusy}
        onClick={() => toUndo && start(undo(timeline, toUndo))}
      />
      <ToolbarButtonComponent
        icon={redoIcon}
        tooltip={`Redo ${toRedo ? `cell [${toRedo.count}]` : 'a cell'}`}
        enabled={!!toRedo && !isBusy}
        onClick={() => toRedo && start(redo(timeline, toRedo))}
      />
    </div>
  );
}
