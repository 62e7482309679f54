import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { Description, Grant } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { Action, OWN_KEYS, Shield, useArmed, useAttempt, useSignal } from './controls';
import { Lines, Literal, baseName, counted } from './text';
import { GrantView, reviewTrust } from './trust';

/** More would crowd out the notebook, so Trust then leads to the whole list first. */
const MAX_RULES_SHOWN = 10;
const MAX_RISKY_SHOWN = 3;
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
  const { digest, review: rules } = props.untrusted;
  const attempt = useAttempt();
  const disabled = !useArmed(digest) || attempt.busy;
  const risky = rules.filter(rule => rule.risk !== 'low');
  const shown = risky.length ? risky.slice(0, MAX_RISKY_SHOWN) : rules.slice(0, MAX_RULES_SHOWN);
  const rest = rules.slice(shown.length);
  const restHigh = rest.filter(rule => rule.risk === 'high').length;
  // One click trusts only what is all of low risk, and all in view.
  const atOnce = !risky.length && !rest.length && shown.every(grant => shortened(grant) === grant);
  const trust = () => (atOnce ? sandbox.request('trust', { digest }) : reviewTrust(sandbox));
  return (
    <div className="pysb-banner" data-kind="trust" role="region" aria-label="Untrusted profile">
      <Shield />
      <div className="pysb-banner-body">
        <p>
          <strong>
            <Literal text={baseName(file)} /> is not trusted.
          </strong>{' '}
          Until it is, it can only narrow the sandbox. Trusting it would grant:
        </p>
        <ul data-risky={risky.length > 0}>
          {shown.map((grant, index) => (
            <li key={index}>
              <GrantView grant={shortened(grant)} />
            </li>
          ))}
        </ul>
        {rest.length > 0 && (
          <p>
            and {counted(rest.length, 'more rule')}
            {restHigh > 0 && `, ${restHigh} of high risk`}.
          </p>
        )}
        {attempt.failure}
      </div>
      <Action
        label={atOnce ? 'Trust' : 'Review and trust…'}
        primary
        disabled={disabled}
        onClick={() => attempt.start(trust)}
      />
      <Action label="Not now" onClick={dismiss} />
    </div>
  );
}

/** The grant itself, if it fits the banner. */
function shortened(grant: Grant): Grant {
  const { rule, profiles } = grant;
  if (rule.length + profiles.join(', ').length <= MAX_RULE_LENGTH) {
    return grant;
  }
  const cut = rule.length > MAX_RULE_LENGTH ? `${rule.slice(0, MAX_RULE_LENGTH)}…` : rule;
  return { ...grant, rule: cut, profiles: [] };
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
