import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { Description } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { Action, OWN_KEYS, Shield, useArmed, useAttempt, useSignal } from './controls';
import { WouldGrant, reviewTrust } from './dialogs';
import { Lines, Literal, baseName, counted } from './text';

/** More would crowd out the notebook, so Trust then leads to the whole list first. */
const MAX_RULES_SHOWN = 10;
const MAX_RULE_LENGTH = 240;

/** Above the cells: an invalid profile file, one that waits for trust, or learning in progress. */
export function Banner(props: {
  notebook: SandboxedNotebook;
  openPanel: () => void;
}): React.JSX.Element {
  const { sandbox } = props.notebook;
  useSignal(sandbox.changed);
  const [dismissed, setDismissed] = React.useState('');
  const { problem, file, untrusted, learning } = sandbox.description ?? {};
  return (
    <div {...OWN_KEYS}>
      {problem && (
        <div className="pysb-banner" data-kind="problem" role="alert">
          <Shield />
          <div className="pysb-banner-body">
            <strong>No cell can run until the profile is fixed.</strong>
            <Lines text={problem} />
          </div>
          <Action label="Check again" onClick={() => sandbox.refresh()} />
        </div>
      )}
      {file && untrusted && untrusted.digest !== dismissed && (
        <Trust {...{ sandbox, file, untrusted }} dismiss={() => setDismissed(untrusted.digest)} />
      )}
      {learning && <Learning sandbox={sandbox} openPanel={props.openPanel} />}
    </div>
  );
}

function Trust(props: {
  sandbox: Sandbox;
  file: string;
  untrusted: NonNullable<Description['untrusted']>;
  dismiss: () => void;
}): React.JSX.Element {
  const { sandbox, file, dismiss } = props;
  const { digest, would_grant: rules } = props.untrusted;
  const attempt = useAttempt();
  const disabled = !useArmed(digest) || attempt.busy;
  const shown = rules.filter(rule => rule.length <= MAX_RULE_LENGTH).slice(0, MAX_RULES_SHOWN);
  const fits = shown.length === rules.length;
  const trust = () => (fits ? sandbox.request('trust', { digest }) : reviewTrust(sandbox));
  return (
    <div className="pysb-banner" data-kind="trust" role="region" aria-label="Untrusted profile">
      <Shield />
      <div className="pysb-banner-body">
        <p>
          <strong>
            <Literal text={baseName(file)} /> is not trusted.
          </strong>{' '}
          Until it is, it can only narrow the sandbox. Trusting it would grant
          {rules.length ? ':' : ' nothing.'}
        </p>
        <WouldGrant rules={shown} />
        {!fits && <p>and {counted(rules.length - shown.length, 'more rule')}.</p>}
        {attempt.failure}
      </div>
      <Action
        label={fits ? 'Trust' : 'Review and trust…'}
        primary
        disabled={disabled}
        onClick={() => attempt.start(trust)}
      />
      <Action label="Not now" onClick={dismiss} />
    </div>
  );
}

function Learning(props: { sandbox: Sandbox; openPanel: () => void }): React.JSX.Element {
  const { sandbox, openPanel } = props;
  const attempt = useAttempt();
  const rules = sandbox.description?.proposals.flatMap(proposal => proposal.rules) ?? [];
  const stop = () => sandbox.request('learn', { on: false }).then(openPanel);
  return (
    <div className="pysb-banner" data-kind="learning" role="status">
      <Shield />
      <div className="pysb-banner-body">
        <p>
          <strong>Learning.</strong> Cells get what they ask for. {counted(rules.length, 'rule')}{' '}
          proposed so far.
        </p>
        {attempt.failure}
      </div>
      <Action label="Stop and review" primary onClick={() => attempt.start(stop)} />
    </div>
  );
}
