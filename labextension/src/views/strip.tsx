import { Cell, ICodeCellModel } from '@jupyterlab/cells';
import { ReactWidget } from '@jupyterlab/ui-components';
import { PanelLayout } from '@lumino/widgets';
import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { CellReport } from '../model/protocol';
import { isAcceptable } from '../model/sandbox';
import { LIMITS, limitOf, readSelector } from '../model/selector';
import { Action, OWN_KEYS, Shield, useAttempt, useSignal } from './controls';
import { reviewDenials } from './dialogs';
import { openPicker } from './picker';
import { Visible, counted, visibleString } from './text';

/** Put the strip, with the profile's badge and the use of budgets, under each code cell's input. */
export function addStrips(notebook: SandboxedNotebook): void {
  const { content } = notebook.panel;
  const seen = new WeakSet<Cell>();
  const add = async (cell: Cell) => {
    seen.add(cell);
    await cell.ready; // A cell far out of view has no input yet.
    if (!cell.isDisposed) {
      const layout = cell.layout as PanelLayout;
      const input = layout.widgets.findIndex(part => part.hasClass('jp-Cell-inputWrapper'));
      layout.insertWidget(input + 1, ReactWidget.create(<Strip {...{ notebook, cell }} />));
    }
  };
  const addMissing = () => {
    if (notebook.sandbox.description) {
      const missing = content.widgets.filter(cell => cell.model.type === 'code' && !seen.has(cell));
      missing.forEach(cell => void add(cell));
    }
  };
  notebook.sandbox.changed.connect(addMissing);
  // The notebook makes a new cell's widget in answer to the same change, so look afterwards.
  content.model?.cells.changed.connect(() => queueMicrotask(addMissing), notebook);
}

function Strip({ notebook, cell }: { notebook: SandboxedNotebook; cell: Cell }) {
  const { sandbox, settings, runs } = notebook;
  const [{ model, id }] = React.useState(() => ({ model: cell.model, id: cell.model.id })); // A disposed cell forgets its model.
  useSignal(notebook.changed);
  useSignal(runs.changed, id);
  useSignal(model.contentChanged);
  if (!sandbox.description || model.isDisposed) {
    return null;
  }
  const selector = readSelector(model.sharedModel.getSource());
  const selected = selector.name;
  const limits = LIMITS.flatMap(limit => limitOf(selector, limit) ?? []);
  const isPlain = selected === null && !limits.length;
  const name = selected ?? sandbox.description.default;
  const { badges, showBudgets } = settings.values;
  const badged = badges === 'always' || (badges === 'selected' && !isPlain);
  const report = showBudgets ? runs.report(id) : undefined;
  const kind = isPlain ? 'default' : sandbox.profile(name) ? 'selected' : 'unknown';
  return (
    <div className="pysb-strip" {...OWN_KEYS}>
      {!!runs.report(id)?.denials.length && <Unshown notebook={notebook} cell={cell} />}
      {report && <Meters usage={report.usage} />}
      {badged && name !== null && (
        <button
          type="button"
          className="pysb-badge"
          data-kind={kind}
          aria-haspopup="menu"
          title={
            kind === 'unknown'
              ? 'No profile has this name'
              : "Choose this cell's profile and limits"
          }
          aria-label={`Sandbox profile: ${visibleString(name)}`}
          onClick={() => openPicker(sandbox, cell)}
        >
          <Shield />
          <Visible text={[name, ...limits].join(' · ')} />
        </button>
      )}
    </div>
  );
}

/** The way to the denials that have no card under the cell. */
function Unshown({ notebook, cell }: { notebook: SandboxedNotebook; cell: Cell }) {
  const { sandbox } = notebook;
  const attempt = useAttempt();
  useSignal((cell.model as ICodeCellModel).outputs.changed);
  const ids = notebook.unshownIds(cell);
  const watched = ids.join(' ');
  React.useEffect(() => {
    const stops = watched ? watched.split(' ').map(id => sandbox.watch(id)) : [];
    return () => stops.forEach(stop => stop());
  }, [sandbox, watched]);
  const open = ids.filter(id => isAcceptable(sandbox.denial(id)));
  return (
    <>
      {attempt.failure}
      {open.length > 0 && (
        <Action
          label={`Review ${counted(open.length, 'denial')}…`}
          disabled={attempt.busy}
          onClick={() => attempt.start(() => reviewDenials(notebook, cell, open))}
        />
      )}
    </>
  );
}

const plain = new Intl.NumberFormat('en', { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat('en', { maximumSignificantDigits: 3, notation: 'compact' });

const duration = (seconds: number) =>
  seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${plain.format(seconds)} s`;
const size = (bytes: number) =>
  bytes < 1e9 ? `${plain.format(bytes / 1e6)} MB` : `${plain.format(bytes / 1e9)} GB`;
const amount = (count: number) => compact.format(count);

function Meters({ usage }: Pick<CellReport, 'usage'>) {
  const { iterations, peak_memory: memory, limits } = usage;
  const time = usage.wall_time - usage.waiting_time;
  return (
    <>
      <Meter label="time" used={time} limit={limits['eval-timeout']} format={duration} />
      <Meter
        label="iterations"
        used={iterations}
        limit={limits['eval-max-iterations']}
        format={amount}
      />
      <Meter label="memory" used={memory} limit={limits['max-memory']} format={size} />
    </>
  );
}

function Meter(props: {
  label: string;
  used: number | null;
  limit: number | undefined;
  format: (value: number) => string;
}) {
  const { label, used, limit, format } = props;
  if (used === null || !limit) {
    return null;
  }
  const share = Math.min(used / limit, 1);
  return (
    <span className="pysb-meter" data-level={share === 1 ? 'spent' : share > 0.8 ? 'near' : 'low'}>
      <span className="pysb-meter-track" aria-hidden>
        <span style={{ width: `${share * 100}%` }} />
      </span>
      {`${label} ${format(used)} of ${format(limit)}`}
    </span>
  );
}
