import { caretRightIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Description } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { SandboxedTab } from '../model/tab';
import { TimelineView } from '../undo/panel';
import { Card } from './card';
import { Action, useAttempt, useSignal } from './controls';
import { Log } from './log';
import { Proposals } from './proposals';
import { Restart } from './restart';
import { RuleRisk } from './risk';
import { Lines, Literal, Visible, baseName, visibleString } from './text';
import { reviewTrust } from './trust';

interface PartProps {
  sandbox: Sandbox;
  description: Description;
}

export function NoSandbox(): React.JSX.Element {
  return (
    <div className="pysb-empty">
      <h3>No sandbox</h3>
      <p>
        The current tab is not a notebook or a console with a running “Python (sandboxed)” kernel.
      </p>
    </div>
  );
}

/** The side panel's content, for the current notebook or console, or else for the last. */
export function Panel({
  tab,
  isCurrent
}: {
  tab: SandboxedTab;
  isCurrent: boolean;
}): React.JSX.Element {
  const { sandbox } = tab;
  useSignal(tab.changed);
  const { description, questions } = sandbox;
  if (!description) {
    return <NoSandbox />;
  }
  const part = { sandbox, description };
  const proposed = description.proposals.flatMap(proposal => proposal.rules);
  return (
    <div className="pysb-panel">
      <Summary {...part} tab={tab} isCurrent={isCurrent} />
      {questions.length > 0 && (
        <Section title="Waiting for you" count={questions.length}>
          {questions.map(denial => (
            <Card key={denial.card} tab={tab} denial={denial} />
          ))}
        </Section>
      )}
      <Section title="Timeline">
        <TimelineView tab={tab} />
      </Section>
      {!description.problem && (
        <Section title="Rules in force">
          <Rules {...part} />
        </Section>
      )}
      <Section title="Session grants" count={description.grants.length}>
        <Grants {...part} />
      </Section>
      {!description.problem && (
        <Section title="Proposed rules" count={proposed.length}>
          <Proposals {...part} />
        </Section>
      )}
      <Section title="Decision log">
        <Log tab={tab} />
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

function Summary(props: PartProps & { tab: SandboxedTab; isCurrent: boolean }): React.JSX.Element {
  const { sandbox, description, tab, isCurrent } = props;
  const { provider, file, untrusted, pinned, problem, needs_restart: restart } = description;
  const attempt = useAttempt();
  return (
    <div className="pysb-summary">
      <h2>Sandbox</h2>
      <dl>
        <dt>{tab.session.type === 'console' ? 'Console' : 'Notebook'}</dt>
        <dd title={visibleString(tab.session.path)}>
          <Visible text={tab.name} />
          {!isCurrent && <span className="pysb-note"> (not the current tab)</span>}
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
      {problem && (
        <>
          <p className="pysb-failure">No cell can run until the profile is fixed.</p>
          <Lines text={problem} />
        </>
      )}
      {restart && (
        <p className="pysb-failure">
          <Visible text={restart} />
        </p>
      )}
      <div className="pysb-actions">
        {restart && <Restart tab={tab} />}
        {untrusted && (
          <Action
            label="Review and trust…"
            onClick={() => attempt.start(() => reviewTrust(sandbox))}
          />
        )}
        {description.has_trust && (
          <Action
            label="Stop trusting"
            title="The file can then only narrow the sandbox. It is not changed."
            disabled={attempt.busy}
            onClick={() => attempt.start(() => sandbox.request('untrust', {}))}
          />
        )}
      </div>
      {attempt.failure}
    </div>
  );
}

function Rules({ sandbox, description }: PartProps): React.JSX.Element {
  const [chosen, setChosen] = React.useState<string | null>(null);
  const attempt = useAttempt();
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
      {attempt.failure}
      <ul className="pysb-list">
        {profile?.rules.map((rule, index) => (
          <li key={index} className="pysb-grant">
            <div>
              <Literal text={rule.rule} />
              <div className="pysb-note">
                <Visible text={rule.origin} />
              </div>
              <RuleRisk rule={rule} />
            </div>
            {rule.removable && description.may_learn && (
              <Action
                label="Remove"
                title="Take this rule out of the profile file. The other rules keep their trust."
                disabled={attempt.busy}
                onClick={() =>
                  attempt.start(() =>
                    sandbox.request('remove_rule', { profile: profile.name, rule: rule.rule })
                  )
                }
              />
            )}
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
