import * as React from 'react';

import { Sandbox } from '../model/sandbox';
import { Shield, useSignal } from './controls';
import { Visible } from './text';

/** The provider, for the status bar and the toolbar. */
export function Status({ sandbox, openPanel }: { sandbox: Sandbox; openPanel: () => void }) {
  useSignal(sandbox.changed);
  if (!sandbox.description) {
    return null;
  }
  const { learning } = sandbox.description;
  const provider = sandbox.description.provider ?? 'no worker';
  return (
    <button
      type="button"
      className="pysb-status"
      data-active={learning}
      title="The provider that confines this kernel. Click to open the Sandbox panel."
      onClick={openPanel}
    >
      <Shield />
      <Visible text={learning ? `${provider} · learning` : provider} />
    </button>
  );
}
