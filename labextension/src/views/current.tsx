import { ReactWidget } from '@jupyterlab/ui-components';
import { ISignal } from '@lumino/signaling';
import * as React from 'react';

import { SandboxedNotebook } from '../model/notebook';

export interface CurrentNotebook {
  get(): SandboxedNotebook | undefined;
  readonly changed: ISignal<unknown, unknown>;
}

/** A view that follows the current notebook, and costs nothing while it is hidden. */
export class CurrentView extends ReactWidget {
  constructor(
    private readonly current: CurrentNotebook,
    private readonly view: (notebook: SandboxedNotebook | undefined) => React.JSX.Element | null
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
    const notebook = this.current.get();
    // The key keeps one notebook's half-made choices out of another's view.
    return (
      <React.Fragment key={notebook?.panel.id}>
        {this.isHidden ? null : this.view(notebook)}
      </React.Fragment>
    );
  }
}
