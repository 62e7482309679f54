import * as React from 'react';

import { Denial } from '../model/protocol';
import { RISKS, consequence, whyHigh } from './wording';

export function Risk({ denial, folder }: { denial: Denial; folder: boolean }): React.JSX.Element {
  const risk = folder && denial.folder ? denial.folder.risk : denial.risk;
  return (
    <p className="pysb-risk" data-risk={risk}>
      <strong>{RISKS[risk]}.</strong> {consequence(denial, folder)}{' '}
      {risk === 'high' && whyHigh(denial)}
    </p>
  );
}
