import { IRenderMime } from '@jupyterlab/rendermime';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { SandboxedNotebook, claimed } from '../model/notebook';
import { stopNamePrefetch } from '../model/prefetch';
import { DENIAL_MIME_TYPE } from '../model/protocol';
import { showAcceptedOutputs } from '../model/withheld';
import { CapturedCard, Card, InertCard, Notice } from './card';
import { useSignal } from './controls';

// As the extension loads, since consoles show outputs too.
stopNamePrefetch();

export function denialRenderers(notebook: SandboxedNotebook): IRenderMime.IRendererFactory {
  showAcceptedOutputs(notebook.panel);
  return {
    // Safe in an untrusted notebook too: an output gives a card nothing but an id to ask about.
    safe: true,
    mimeTypes: [DENIAL_MIME_TYPE],
    defaultRank: 0,
    createRenderer: () => new DenialRenderer(notebook)
  };
}

class DenialRenderer extends ReactWidget implements IRenderMime.IRenderer {
  constructor(private readonly notebook: SandboxedNotebook) {
    super();
    this.addClass('pysb-DenialOutput');
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.data = model.data[DENIAL_MIME_TYPE];
    this.update();
    return Promise.resolve();
  }

  protected render(): React.JSX.Element {
    const key = claimed(this.data, 'id');
    return <DenialOutput key={key} notebook={this.notebook} data={this.data} node={this.node} />;
  }

  private data: unknown;
}

function DenialOutput(props: {
  notebook: SandboxedNotebook;
  data: unknown;
  node: Element;
}): React.JSX.Element {
  const { notebook, data, node } = props;
  const id = claimed(data, 'id');
  const cell = notebook.cellAround(node);
  useSignal(notebook.changed);
  useSignal(notebook.runs.changed, cell?.model.id);
  React.useEffect(() => notebook.sandbox.watch(id), [notebook, id]);
  const denial = notebook.sandbox.denial(id);
  if (denial === undefined) {
    return <p className="pysb-note">Asking the kernel about a denial…</p>;
  }
  if (denial === null) {
    return <InertCard savedText={claimed(data, 'message')} />;
  }
  const View = node.matches('.jp-OutputArea .jp-OutputArea *') ? CapturedCard : Card;
  const card = <View notebook={notebook} denial={denial} cell={cell} />;
  return denial.notice ? <Notice denial={denial}>{card}</Notice> : card;
}
