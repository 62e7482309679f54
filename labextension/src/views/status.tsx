import * as React from 'react';

import { Sandbox } from '../model/sandbox';
import { Shield, useSignal } from './controls';
import { Visible } from './text';

/** The provider, for the status bar and the toolbar. The status bar has its own item for questions. */
export function Status(props: { sandbox: Sandbox; openPanel: () => void; inToolbar?: boolean }) {
  const { sandbox, openPanel, inToolbar } = props;
  useSignal(sandbox.changed);
  if (!sandbox.description) {
    return null;
  }
  const { learning, held } = sandbox.description;
  const isWaiting = inToolbar && held.length > 0;
  const activity = isWaiting ? ' · waiting for you' : learning ? ' · learning' : '';
  const provider = sandbox.description.provider ?? 'no worker';
  return (
    <button
      type="button"
      className={isWaiting ? 'pysb-status pysb-waiting' : 'pysb-status'}
      data-active={learning && !isWaiting}
      title="The provider that confines this kernel. Click to open the Sandbox panel."
      onClick={openPanel}
    >
      <Shield />
      <Visible text={provider + activity} />
    </button>
  );
}
