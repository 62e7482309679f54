import * as React from 'react';

import { Description, Proposal, RulesByProfile, Scope } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { Action, Check, useArmed, useAttempt } from './controls';
import { LEARNING_EXPLAINED } from './dialogs';
import { RuleRisk } from './risk';
import { Lines, Literal, Visible, counted } from './text';
import { SCOPES } from './wording';

type Proposed = Proposal['review'][number];

interface Verdict {
  kept: boolean;
  narrowed: boolean;
}

/** What learning proposes. A person can untick or narrow each rule before they accept the rest. */
export function Proposals(props: {
  sandbox: Sandbox;
  description: Description;
}): React.JSX.Element {
  const { sandbox } = props;
  const { proposals, learning, may_learn: mayLearn } = props.description;
  const attempt = useAttempt();
  const [verdicts, setVerdicts] = React.useState<Record<string, Verdict>>({});
  React.useEffect(() => setVerdicts({}), [proposals.length === 0]);
  const verdictOn = (profile: string, { rule, risk }: Proposed) =>
    verdicts[`${profile} ${rule}`] ?? { kept: risk !== 'high', narrowed: false };
  const chosen: RulesByProfile = Object.fromEntries(
    proposals.map(({ profile, review }) => [
      profile,
      review.flatMap(proposed => {
        const { kept, narrowed } = verdictOn(profile, proposed);
        return !kept
          ? []
          : narrowed && proposed.narrower.length
            ? proposed.narrower
            : [proposed.rule];
      })
    ])
  );
  // The kernel is told which rules were shown, and refuses if a running cell has added to them.
  const rules = Object.fromEntries(proposals.map(each => [each.profile, each.rules]));
  const disabled = !useArmed(JSON.stringify(rules)) || attempt.busy;
  const accept = (scope: Scope) => sandbox.request('accept_proposals', { scope, rules, chosen });
  const explanation = mayLearn ? LEARNING_EXPLAINED : 'This kernel is not allowed to learn.';
  return (
    <>
      {!proposals.length && <p className="pysb-note">{explanation}</p>}
      {proposals.map(({ profile, review }) => (
        <React.Fragment key={profile}>
          <p className="pysb-note">
            {counted(review.length, 'rule')} for the profile <Visible text={profile} />
          </p>
          <ul className="pysb-list pysb-proposals">
            {review.map(proposed => (
              <Item
                key={proposed.rule}
                proposed={proposed}
                verdict={verdictOn(profile, proposed)}
                decide={verdict =>
                  setVerdicts({ ...verdicts, [`${profile} ${proposed.rule}`]: verdict })
                }
              />
            ))}
          </ul>
          <Preview sandbox={sandbox} profile={profile} rules={chosen[profile] ?? []} />
        </React.Fragment>
      ))}
      <div className="pysb-actions">
        {proposals.length > 0 &&
          (['saved', 'session'] as const).map(scope => (
            <Action
              key={scope}
              label={SCOPES[scope].label}
              primary={scope === 'saved'}
              disabled={disabled || !Object.values(chosen).flat().length}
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

function Item(props: { proposed: Proposed; verdict: Verdict; decide: (verdict: Verdict) => void }) {
  const { proposed, verdict, decide } = props;
  const { length } = proposed.narrower;
  return (
    <li>
      <Check checked={verdict.kept} onChange={kept => decide({ ...verdict, kept })}>
        <Literal text={proposed.rule} />
      </Check>
      <RuleRisk rule={proposed} />
      {verdict.kept && length > 0 && (
        <Check checked={verdict.narrowed} onChange={narrowed => decide({ ...verdict, narrowed })}>
          Only the {counted(length, 'path')} that cells used
        </Check>
      )}
    </li>
  );
}

/** What saving these rules would change in the profile file. */
function Preview(props: { sandbox: Sandbox; profile: string; rules: string[] }) {
  const { sandbox, profile, rules } = props;
  const [diff, setDiff] = React.useState<string | null>(null);
  React.useEffect(() => {
    let wanted = true;
    const show = (text: string | null) => wanted && setDiff(text);
    sandbox.request('preview', { profile, rules }).then(
      answer => show(answer.diff),
      () => show(null)
    );
    return () => void (wanted = false);
  }, [sandbox, profile, JSON.stringify(rules)]);
  return diff && rules.length ? <Lines text={diff} diff /> : null;
}
