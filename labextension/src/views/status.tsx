import * as React from 'react';

import { Sandbox } from '../model/sandbox';
import { Shield, useSignal } from './controls';
import { Visible } from './text';

/** The provider, for the status bar and the toolbar. It also calls attention to a held call. */
export function Status({ sandbox, openPanel }: { sandbox: Sandbox; openPanel: () => void }) {
  useSignal(sandbox.changed);
  if (!sandbox.description) {
    return null;
  }
  const { held, learning } = sandbox.description;
  const provider = sandbox.description.provider ?? 'no worker';
  const activity = held.length ? `${held.length} waiting` : learning ? 'learning' : '';
  return (
    <button
      type="button"
      className="pysb-status"
      data-active={!!activity}
      title="The provider that confines this kernel. Click to open the Sandbox panel."
      onClick={openPanel}
    >
      <Shield />
      <Visible text={activity ? `${provider} · ${activity}` : provider} />
    </button>
  );
}
