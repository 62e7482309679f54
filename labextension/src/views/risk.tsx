import * as React from 'react';

import { Choice, Denial, RatedRule } from '../model/protocol';
import { Visible } from './text';
import { RISKS, consequence, whyHigh } from './wording';

export function Risk({ denial, choice }: { denial: Denial; choice: Choice }): React.JSX.Element {
  const { risk } = choice;
  return (
    <p className="pysb-risk" data-risk={risk}>
      <strong>{RISKS[risk]}.</strong> {consequence(denial, choice)}{' '}
      {risk === 'high' && whyHigh(denial)}
    </p>
  );
}

/** A card's mark, for a rule of a profile. Low risk goes unmarked, so that the rest stands out. */
export function RuleRisk({
  rule: { risk, reason }
}: {
  rule: RatedRule;
}): React.JSX.Element | null {
  return risk === 'low' ? null : (
    <p className="pysb-risk" data-risk={risk}>
      <strong>{RISKS[risk]}.</strong> <Visible text={reason} />
    </p>
  );
}
