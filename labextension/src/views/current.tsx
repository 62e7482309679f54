import { ReactWidget } from '@jupyterlab/ui-components';
import { ISignal } from '@lumino/signaling';
import * as React from 'react';

import { SandboxedTab } from '../model/tab';

export interface CurrentTab {
  get(): SandboxedTab | undefined;
  readonly changed: ISignal<unknown, unknown>;
}

/** A view that follows the current tab, and costs nothing while it is hidden. */
export class CurrentView extends ReactWidget {
  constructor(
    private readonly current: CurrentTab,
    private readonly view: (tab: SandboxedTab | undefined) => React.JSX.Element | null
  ) {
    super();
    current.changed.connect(this.update, this);
  }

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onAfterHide(): void {
    this.update();
  }

  protected render(): React.JSX.Element {
    const tab = this.current.get();
    // The key keeps one tab's half-made choices out of another's view.
    return (
      <React.Fragment key={tab?.widget.id}>{this.isHidden ? null : this.view(tab)}</React.Fragment>
    );
  }
}
