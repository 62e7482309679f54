import { Cell } from '@jupyterlab/cells';
import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { Denial } from '../model/protocol';
import { isAcceptable } from '../model/sandbox';
import { Action, Attempt, OWN_KEYS, Shield, useArmed, useAttempt } from './controls';
import { reviewDenials } from './dialogs';
import { Risk } from './risk';
import { Literal, Visible } from './text';
import { DISPLAY_GONE, SCOPES, SCOPE_ORDER, SHOW_ONCE, attempted, headline } from './wording';

interface CardProps {
  notebook: SandboxedNotebook;
  denial: Denial;
  /** Absent where the card stands outside its cell. */
  cell?: Cell;
}

/** One denial, in the live kernel's words, with the ways forward. */
export function Card(props: CardProps): React.JSX.Element {
  const { denial } = props;
  const [wantsFolder, setFolder] = React.useState(false);
  const folder = wantsFolder && !!denial.folder;
  const settled = !['open', 'held'].includes(denial.status);
  const attempt = useAttempt();
  const acceptable = isAcceptable(props.denial);
  const rule = denial.accepted?.rule ?? (folder ? denial.folder?.rule : denial.rule);
  const needsReason =
    !denial.rule || denial.notice || ['budget', 'output', 'profile'].includes(denial.kind);
  return (
    <div
      className="pysb-card"
      data-status={denial.status}
      role="group"
      aria-label="Sandbox denial"
      {...OWN_KEYS}
    >
      <Heading denial={denial} />
      {needsReason && !settled && (
        <p>
          <Visible text={denial.message} />
        </p>
      )}
      {rule && denial.status !== 'allowed' && (
        <div className="pysb-row">
          <span className="pysb-label">Rule</span>
          <span className="pysb-rule">
            <Literal text={rule} />
          </span>
          {acceptable && denial.folder && (
            <Check label="Whole folder" checked={folder} onChange={setFolder} />
          )}
        </div>
      )}
      {acceptable && <Risk denial={denial} folder={folder} />}
      {denial.display === 'gone' && <p className="pysb-note">{DISPLAY_GONE}</p>}
      {denial.obstacle && (
        <p className="pysb-note">
          <Visible text={denial.obstacle} />
        </p>
      )}
      <Choices {...props} folder={folder} attempt={attempt} />
      {attempt.failure}
    </div>
  );
}

/** One quiet line for a denial by which nothing failed. It opens to its card. */
export function Notice(props: { denial: Denial; children: React.ReactNode }): React.JSX.Element {
  const { denial, children } = props;
  // The card is made when it opens, so that its buttons wait from then on.
  const [open, setOpen] = React.useState(false);
  const allowed = denial.status === 'accepted' || denial.status === 'allowed';
  return (
    <details
      className="pysb-notice"
      onToggle={event => setOpen(event.currentTarget.open)}
      {...OWN_KEYS}
    >
      <summary className="pysb-note" style={{ cursor: 'pointer' }}>
        Your settings in <Literal text={denial.target} /> were not read
        {allowed && ', and are now allowed'}.
      </summary>
      {open && children}
    </details>
  );
}

function Heading({ denial }: { denial: Denial }): React.JSX.Element {
  return (
    <div className="pysb-heading">
      <span className="pysb-title">
        <Shield />
        <strong role="status">{headline(denial)}:</strong> <Visible text={attempted(denial)} />{' '}
        <Literal text={denial.target} />
      </span>
      <span className="pysb-note">
        {denial.count > 1 && `${denial.count} times · `}
        {denial.line !== null && `line ${denial.line} · `}
        profile <Visible text={denial.profile} />
      </span>
    </div>
  );
}

function Choices(props: CardProps & { folder: boolean; attempt: Attempt }): React.JSX.Element {
  const { notebook, denial, cell, folder, attempt } = props;
  const { sandbox, settings } = notebook;
  const disabled = !useArmed(denial.id) || attempt.busy;
  const held = denial.status === 'held';
  const allowed = denial.status === 'accepted' || denial.status === 'allowed';
  const acceptable = isAcceptable(props.denial);
  const ended = cell && !held && !notebook.runs.isRunning(cell.model.id);
  const ids = cell ? notebook.denialIds(cell) : [];
  const open = ids
    .map(id => sandbox.denial(id))
    .filter(isAcceptable)
    .filter(each => !each.notice);
  const openIds = open.map(each => each.id);
  const isKept = denial.display === 'kept';
  const toRun = isKept ? undefined : cell; // A kept output appears with no rerun.
  const allToRun = open.every(each => each.display === 'kept') ? undefined : cell;
  const scopes = SCOPE_ORDER.filter(scope => scope !== 'once' || denial.display !== 'gone');
  const offered = acceptable
    ? scopes
    : isKept && denial.status === 'allowed'
      ? scopes.slice(0, 1)
      : [];
  return (
    <div className="pysb-actions">
      {offered.map(scope => (
        <Action
          key={scope}
          label={(isKept && scope === 'once' ? SHOW_ONCE : SCOPES[scope]).label}
          title={(isKept && scope === 'once' ? SHOW_ONCE : SCOPES[scope]).hint}
          primary={scope === 'once' && denial.risk !== 'high'}
          disabled={disabled}
          onClick={() => attempt.start(() => notebook.allow([denial], scope, toRun, folder))}
        />
      ))}
      {held && (
        <Action
          label="Refuse"
          title="Let the call fail"
          disabled={disabled}
          onClick={() => attempt.start(() => sandbox.request('refuse', { id: denial.id }))}
        />
      )}
      {cell && open.length > 1 && open.at(-1)?.id === denial.id && (
        <Action
          label={`Allow all ${open.length}…`}
          title="Review and accept all of this cell's rules together"
          disabled={disabled}
          onClick={() => attempt.start(() => reviewDenials(notebook, allToRun, openIds))}
        />
      )}
      {ended && acceptable && !isKept && (
        <Check
          label="Then run again"
          checked={settings.values.runAgain}
          onChange={checked => settings.setRunAgain(checked)}
        />
      )}
      {ended && allowed && !denial.continued && !isKept && denial.display !== 'shown' && (
        <Action label="Run again" primary={!open.length} onClick={() => notebook.run(cell)} />
      )}
    </div>
  );
}

function Check(props: {
  label: string;
  checked: boolean;
  onChange: (checked: boolean) => void;
}): React.JSX.Element {
  const { label, checked, onChange } = props;
  return (
    <label className="pysb-check">
      <input type="checkbox" checked={checked} onChange={event => onChange(event.target.checked)} />
      {label}
    </label>
  );
}

/** A denial inside a widget, where cell code can clip or cover it. Only a dialog can grant it. */
export function CapturedCard({ notebook, denial, cell }: CardProps): React.JSX.Element {
  const attempt = useAttempt();
  const { id, status, message } = denial;
  return (
    <div className="pysb-card" data-status={status} {...OWN_KEYS}>
      <Heading denial={denial} />
      <p>
        <Visible text={message} />
      </p>
      <div className="pysb-actions">
        {isAcceptable(denial) && (
          <Action
            label="Review…"
            disabled={attempt.busy}
            onClick={() => attempt.start(() => reviewDenials(notebook, cell, [id]))}
          />
        )}
        {status === 'held' && (
          <Action
            label="Refuse"
            onClick={() => attempt.start(() => notebook.sandbox.request('refuse', { id }))}
          />
        )}
      </div>
      {attempt.failure}
    </div>
  );
}

/** An output that the live kernel does not vouch for. It offers nothing, and shows no rule. */
export function InertCard({ savedText }: { savedText: string }): React.JSX.Element {
  const [open, setOpen] = React.useState(false);
  return (
    <div className="pysb-card" data-status="inert" {...OWN_KEYS}>
      <details onToggle={event => setOpen(event.currentTarget.open)}>
        <summary>
          A saved denial that the running kernel does not know. Run the cell again to act on it.
        </summary>
        {open && (
          <p>
            Unverified text from the notebook: <Visible text={savedText} />
          </p>
        )}
      </details>
    </div>
  );
}
