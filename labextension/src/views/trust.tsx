import * as React from 'react';

import { Grant } from '../model/protocol';
import { Sandbox } from '../model/sandbox';
import { ask } from './dialogs';
import { RuleRisk } from './risk';
import { Literal, Visible } from './text';

/** Show what the file would grant, or what an edit changed, and trust it once each rule of high risk is ticked. */
export async function reviewTrust(sandbox: Sandbox): Promise<void> {
  const { file, untrusted } = await sandbox.request('describe', {});
  if (!file || !untrusted) {
    throw new Error('No profile file is waiting for trust.');
  }
  const rules = untrusted.changes ?? untrusted.review;
  const unconfirmed = new Set(rules.filter(grant => grant.risk === 'high'));
  const body = (
    <>
      <p>
        {untrusted.changes ? (
          <>
            This has changed in <Literal text={file} /> since you trusted it.
          </>
        ) : (
          <>
            Trusting <Literal text={file} /> would grant all of this.
          </>
        )}
        {unconfirmed.size > 0 && ' To trust it, first tick each rule of high risk.'}
      </p>
      <ul className="pysb-list">
        {rules.map((grant, index) => (
          <li key={index}>
            <GrantView grant={grant} />
            {grant.risk === 'high' && (
              <label className="pysb-check">
                {/* The dialog keeps its accepting button off while a required box is empty. */}
                <input
                  type="checkbox"
                  required
                  onChange={({ target }) => unconfirmed[target.checked ? 'delete' : 'add'](grant)}
                />
                Grant this
              </label>
            )}
          </li>
        ))}
      </ul>
    </>
  );
  if ((await ask('Trust this profile file?', body, ['Trust'])) !== 0) {
    return;
  }
  if (unconfirmed.size) {
    throw new Error('Nothing was trusted. Tick each rule of high risk first.');
  }
  await sandbox.request('trust', { digest: untrusted.digest });
}

export function GrantView({ grant }: { grant: Grant }): React.JSX.Element {
  const { rule, profiles, change } = grant;
  return (
    <>
      {change && (
        <span className="pysb-change" data-change={change}>
          {change === 'added' ? 'Added' : 'Removed'}{' '}
        </span>
      )}
      <Literal text={rule} />{' '}
      {profiles.length > 0 && (
        <span className="pysb-note">
          {profiles.length > 1 ? 'profiles' : 'profile'} <Visible text={profiles.join(', ')} />
        </span>
      )}
      <RuleRisk rule={grant} />
    </>
  );
}
