import { caretRightIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';
import { Description, Scope } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { Card } from './card';
import { Action, useArmed, useAttempt, useSignal } from './controls';
import { LEARNING_EXPLAINED } from './dialogs';
import { Log } from './log';
import { RuleRisk } from './risk';
import { Lines, Literal, Visible, baseName, counted, visibleString } from './text';
import { reviewTrust } from './trust';
import { SCOPES } from './wording';

interface PartProps {
  sandbox: Sandbox;
  description: Description;
}

export function NoSandbox(): React.JSX.Element {
  return (
    <div className="pysb-empty">
      <h3>No sandbox</h3>
      <p>The current tab is not a notebook with a running “Python (sandboxed)” kernel.</p>
    </div>
  );
}

/** The side panel's content, for the current notebook. */
export function Panel({ notebook }: { notebook: SandboxedNotebook }): React.JSX.Element {
  const { sandbox } = notebook;
  useSignal(notebook.changed);
  const { description } = sandbox;
  if (!description) {
    return <NoSandbox />;
  }
  const part = { sandbox, description };
  const held = description.held.flatMap(id => sandbox.denial(id) ?? []);
  const proposed = description.proposals.flatMap(proposal => proposal.rules);
  return (
    <div className="pysb-panel">
      <Summary {...part} path={notebook.panel.context.path} />
      {held.length > 0 && (
        <Section title="Waiting for you" count={held.length}>
          {held.map(denial => (
            <Card key={denial.id} notebook={notebook} denial={denial} />
          ))}
        </Section>
      )}
      <Section title="Rules in force">
        <Rules {...part} />
      </Section>
      <Section title="Session grants" count={description.grants.length}>
        <Grants {...part} />
      </Section>
      <Section title="Proposed rules" count={proposed.length}>
        <Proposals {...part} />
      </Section>
      <Section title="Decision log">
        <Log notebook={notebook} />
      </Section>
    </div>
  );
}

function Section(props: { title: string; count?: number; children: React.ReactNode }) {
  const { title, count, children } = props;
  return (
    <details className="pysb-section" aria-label={title} open>
      <summary>
        <caretRightIcon.react tag="span" className="pysb-icon" />
        {title}
        {!!count && <span className="pysb-count">{count}</span>}
      </summary>
      <div className="pysb-section-body">{children}</div>
    </details>
  );
}

function Summary({ sandbox, description, path }: PartProps & { path: string }): React.JSX.Element {
  const { provider, file, untrusted, pinned, problem } = description;
  const attempt = useAttempt();
  return (
    <div className="pysb-summary">
      <h2>Sandbox</h2>
      <dl>
        <dt>Notebook</dt>
        <dd>
          <Visible text={baseName(path)} />
        </dd>
        <dt>Provider</dt>
        <dd>
          <Visible text={provider ?? 'no worker is running'} />
        </dd>
        <dt>{pinned ? 'Pinned to' : 'Default'}</dt>
        <dd>
          <Visible text={description.default ?? 'none'} />
        </dd>
        <dt>File</dt>
        <dd title={visibleString(file ?? '')}>
          <Visible text={file ? baseName(file) : 'none'} />
          {untrusted && ' (not trusted)'}
        </dd>
      </dl>
      {problem && <Lines text={problem} />}
      {untrusted && (
        <Action
          label="Review and trust…"
          onClick={() => attempt.start(() => reviewTrust(sandbox))}
        />
      )}
      {attempt.failure}
    </div>
  );
}

function Rules({ sandbox, description }: PartProps): React.JSX.Element {
  const [chosen, setChosen] = React.useState<string | null>(null);
  const profile = sandbox.profile(chosen) ?? sandbox.profile(description.default);
  return (
    <>
      <select
        className="pysb-field"
        aria-label="Profile to show"
        value={profile?.name}
        onChange={event => setChosen(event.target.value)}
      >
        {description.profiles.map(({ name }) => (
          <option key={name} value={name}>
            {visibleString(name === description.default ? `${name} (default)` : name)}
          </option>
        ))}
      </select>
      <ul className="pysb-list">
        {profile?.rules.map((rule, index) => (
          <li key={index}>
            <Literal text={rule.rule} />
            <div className="pysb-note">
              <Visible text={rule.origin} />
            </div>
            <RuleRisk rule={rule} />
          </li>
        ))}
      </ul>
    </>
  );
}

function Grants({ sandbox, description: { grants } }: PartProps): React.JSX.Element {
  const attempt = useAttempt();
  return (
    <>
      {!grants.length && <p className="pysb-note">Nothing is allowed for this session only.</p>}
      <ul className="pysb-list">
        {grants.map(grant => (
          <li key={JSON.stringify(grant)} className="pysb-grant">
            <div>
              <Literal text={grant.rule} />
              <div className="pysb-note">
                profile <Visible text={grant.profile} />
              </div>
            </div>
            <Action
              label="Revoke"
              disabled={attempt.busy}
              onClick={() => attempt.start(() => sandbox.request('revoke', grant))}
            />
          </li>
        ))}
      </ul>
      {attempt.failure}
    </>
  );
}

function Proposals({ sandbox, description }: PartProps): React.JSX.Element {
  const { proposals, learning, may_learn: mayLearn } = description;
  const attempt = useAttempt();
  // The kernel is told which rules were shown, and refuses if a running cell has added to them.
  const rules = Object.fromEntries(proposals.map(each => [each.profile, each.rules]));
  const disabled = !useArmed(JSON.stringify(rules)) || attempt.busy;
  const accept = (scope: Scope) => sandbox.request('accept_proposals', { scope, rules });
  const explanation = mayLearn ? LEARNING_EXPLAINED : 'This kernel is not allowed to learn.';
  return (
    <>
      {!proposals.length && <p className="pysb-note">{explanation}</p>}
      {proposals.map(({ profile, rules, diff }) => (
        <div key={profile}>
          <p className="pysb-note">
            {counted(rules.length, 'rule')} for the profile <Visible text={profile} />
          </p>
          {diff ? (
            <Lines text={diff} diff />
          ) : (
            rules.map(rule => (
              <p key={rule}>
                <Literal text={rule} />
              </p>
            ))
          )}
        </div>
      ))}
      <div className="pysb-actions">
        {proposals.length > 0 &&
          (['saved', 'session'] as const).map(scope => (
            <Action
              key={scope}
              label={SCOPES[scope].label}
              primary={scope === 'saved'}
              disabled={disabled}
              onClick={() => attempt.start(() => accept(scope))}
            />
          ))}
        {proposals.length > 0 && (
          <Action
            label="Discard"
            disabled={attempt.busy}
            onClick={() => attempt.start(() => sandbox.request('discard_proposals', {}))}
          />
        )}
        {mayLearn && (
          <Action
            label={learning ? 'Stop learning' : 'Start learning'}
            disabled={attempt.busy}
            onClick={() => attempt.start(() => sandbox.request('learn', { on: !learning }))}
          />
        )}
      </div>
      {attempt.failure}
    </>
  );
}
