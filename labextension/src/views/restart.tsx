import { SessionContextDialogs } from '@jupyterlab/apputils';
import * as React from 'react';

import { SandboxedTab } from '../model/tab';
import { Action } from './controls';

/** It asks first, as the Kernel menu does. */
export function Restart({ tab }: { tab: SandboxedTab }): React.JSX.Element {
  const restart = () => void new SessionContextDialogs().restart(tab.session);
  return <Action label="Restart kernel…" primary onClick={restart} />;
}
