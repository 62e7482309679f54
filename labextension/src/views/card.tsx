import { Cell } from '@jupyterlab/cells';
import * as React from 'react';

import { Denial } from '../model/protocol';
import { firstToAllow, isAcceptable, isForOneCall } from '../model/sandbox';
import { SandboxedTab } from '../model/tab';
import { CardActions } from './card-actions';
import { Choices, Rules } from './choices';
import { Action, OWN_KEYS, Shield, givesFocusBack, useAttempt } from './controls';
import { reviewDenials } from './dialogs';
import { Literal, Visible } from './text';
import { DISPLAY_GONE, attempted, headline } from './wording';

/** Of these, the headline alone does not say what happened. */
const EXPLAINED_KINDS = ['budget', 'output', 'profile'];

interface CardProps {
  tab: SandboxedTab;
  denial: Denial;
  /** Absent where the card stands outside its cell. */
  cell?: Cell;
}

/** A denial and those that wait with it, in the live kernel's words, with the ways forward. */
export function Card({ tab, denial, cell }: CardProps): React.JSX.Element {
  const [chosen, setChosen] = React.useState<Record<string, number>>({});
  const attempt = useAttempt();
  const denials = tab.sandbox.onCard(denial.card);
  const answers = denials
    .filter(isAcceptable)
    .map(each => ({ denial: each, choice: chosen[each.id] ?? firstToAllow(each) }));
  const { status } = denials.find(each => each.status === 'held') ?? answers[0]?.denial ?? denial;
  const wentOnUnseen = cell && !tab.runs.last(cell.model.id) && denial.continued && denial.finished;
  return (
    <div
      className="pysb-card"
      data-status={status}
      role="group"
      aria-label="Sandbox denial"
      {...givesFocusBack(tab)}
    >
      {denials.map(each => (
        <Part key={each.id} denial={each}>
          {isAcceptable(each) && !isForOneCall(each) && (
            <Choices
              denial={each}
              chosen={chosen[each.id] ?? firstToAllow(each)}
              choose={index => setChosen({ ...chosen, [each.id]: index })}
            />
          )}
        </Part>
      ))}
      {wentOnUnseen && <p className="pysb-note">The cell went on, and has finished.</p>}
      <CardActions {...{ tab, cell, denials, answers, attempt }} />
      {attempt.failure}
    </div>
  );
}

function Part({ denial, children }: { denial: Denial; children: React.ReactNode }) {
  const { status, kind, accepted, others, obstacle } = denial;
  const isOpen = status === 'open' || status === 'held';
  const needsReason =
    !denial.rule || denial.notice || isForOneCall(denial) || EXPLAINED_KINDS.includes(kind);
  return (
    <div className="pysb-card-part">
      <Heading denial={denial} />
      {isOpen && others.length > 0 && (
        <p className="pysb-note pysb-others">
          Also{' '}
          {others.map(other => (
            <Literal key={other} text={other} />
          ))}
        </p>
      )}
      {isOpen && needsReason && (
        <p>
          <Visible text={denial.message} />
        </p>
      )}
      {isOpen && !needsReason && denial.reason && (
        <p className="pysb-note">
          <Visible text={denial.reason} />
        </p>
      )}
      {accepted && !isForOneCall(denial) && (
        <p>
          <Rules rules={accepted.rules ?? [accepted.rule]} />
        </p>
      )}
      {children}
      {denial.display === 'gone' && <p className="pysb-note">{DISPLAY_GONE}</p>}
      {obstacle && (
        <p className="pysb-note">
          <Visible text={obstacle} />
        </p>
      )}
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
        {denial.count > 1 && `${denial.count.toLocaleString('en')} times · `}
        {denial.line !== null && `line ${denial.line} · `}
        profile <Visible text={denial.profile} />
      </span>
    </div>
  );
}

/** A denial inside a widget, where cell code can clip or cover it. Only a dialog can grant it. */
export function CapturedCard({ tab, denial, cell }: CardProps): React.JSX.Element {
  const attempt = useAttempt();
  const { id, status, message } = denial;
  return (
    <div className="pysb-card" data-status={status} {...givesFocusBack(tab)}>
      <Heading denial={denial} />
      <p>
        <Visible text={message} />
      </p>
      <div className="pysb-actions">
        {isAcceptable(denial) && (
          <Action
            label="Review…"
            disabled={attempt.busy}
            onClick={() => attempt.start(() => reviewDenials(tab, cell, [id]))}
          />
        )}
        {status === 'held' && (
          <Action label="Refuse" onClick={() => attempt.start(() => tab.refuse([id]))} />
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
