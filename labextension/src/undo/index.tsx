/** Joins undo to a notebook and to the application's commands. */

import { Cell } from '@jupyterlab/cells';
import { ReactWidget } from '@jupyterlab/ui-components';
import { CommandRegistry } from '@lumino/commands';
import { PanelLayout } from '@lumino/widgets';
import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { SandboxedTab } from '../model/tab';
import { CurrentTab } from '../views/current';
import { forceStop, redo, undo } from './actions';
import { ChangesLine } from './changes';
import { UndoButtons } from './panel';
import { Timeline } from './timeline';

const GRACE_MILLISECONDS = 1500;

export const UNDO_COMMANDS = {
  'pysb:undo': {
    label: () => 'Undo the Last Cell That Ran',
    applies: (tab: SandboxedTab) => !!Timeline.of(tab).toUndo && !Timeline.of(tab).isBusy,
    run: (tab: SandboxedTab) => {
      const timeline = Timeline.of(tab);
      return timeline.toUndo && undo(timeline, timeline.toUndo);
    }
  },
  'pysb:redo': {
    label: () => 'Redo the Cell That Was Undone',
    applies: (tab: SandboxedTab) => !!Timeline.of(tab).toRedo && !Timeline.of(tab).isBusy,
    run: (tab: SandboxedTab) => {
      const timeline = Timeline.of(tab);
      return timeline.toRedo && redo(timeline, timeline.toRedo);
    }
  },
  'pysb:force-stop': {
    label: () => 'Stop the Running Cell by Force…',
    applies: (tab: SandboxedTab) => tab.session.session?.kernel?.status === 'busy',
    run: (tab: SandboxedTab) => forceStop(Timeline.of(tab))
  }
};

/** Offer a stop by force if a cell outlasts an interrupt. */
export function followInterrupts(commands: CommandRegistry, current: CurrentTab): void {
  commands.commandExecuted.connect((_, { id }) => {
    const tab = current.get();
    if (tab && /:interrupt(-kernel)?$/.test(id)) {
      Timeline.of(tab).noteInterrupt(GRACE_MILLISECONDS);
    }
  });
}

export function addUndo(notebook: SandboxedNotebook): void {
  const timeline = Timeline.of(notebook);
  const { content, toolbar } = notebook.panel;
  const seen = new WeakSet<Cell>();
  const addLine = async (cell: Cell, cellId: string) => {
    seen.add(cell);
    await cell.ready;
    if (!cell.isDisposed) {
      const line = ReactWidget.create(<ChangesLine {...{ timeline, cellId }} />);
      (cell.layout as PanelLayout).addWidget(line);
    }
  };
  const update = () => {
    const last = new Map(timeline.steps.map(step => [step.cell_id, step]));
    for (const cell of content.widgets) {
      const { id } = cell.model;
      const step = last.get(id);
      cell.toggleClass('pysb-mod-undone', !!step?.undone && !notebook.runs.isRunning(id));
      const hasNews = step?.undone || step?.changed || notebook.runs.report(id)?.changes.length;
      if (hasNews && !seen.has(cell)) {
        void addLine(cell, id);
      }
    }
  };
  timeline.changed.connect(update);
  notebook.runs.changed.connect(update);
  // A cell that is moved gets a new widget.
  content.model?.cells.changed.connect(() => queueMicrotask(update), notebook);

  const buttons = ReactWidget.create(<UndoButtons tab={notebook} />);
  if (!toolbar.insertAfter('restart-and-run', 'pysb-undo', buttons)) {
    toolbar.addItem('pysb-undo', buttons);
  }
}
