import { IRenderMime } from '@jupyterlab/rendermime';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { DENIAL_MIME_TYPE } from '../model/protocol';
import { SandboxedTab, claimed } from '../model/tab';
import { CapturedCard, Card, InertCard, Notice } from './card';
import { useSignal } from './controls';

export function denialRenderers(tab: SandboxedTab): IRenderMime.IRendererFactory {
  return {
    // Safe in an untrusted notebook too: an output gives a card nothing but an id to ask about.
    safe: true,
    mimeTypes: [DENIAL_MIME_TYPE],
    defaultRank: 0,
    createRenderer: () => new DenialRenderer(tab)
  };
}

class DenialRenderer extends ReactWidget implements IRenderMime.IRenderer {
  constructor(private readonly tab: SandboxedTab) {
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
    return <DenialOutput key={key} tab={this.tab} data={this.data} node={this.node} />;
  }

  private data: unknown;
}

function DenialOutput(props: {
  tab: SandboxedTab;
  data: unknown;
  node: Element;
}): React.JSX.Element | null {
  const { tab, data, node } = props;
  const id = claimed(data, 'id');
  const cell = tab.cellAround(node);
  useSignal(tab.changed);
  useSignal(tab.runs.changed, cell?.model.id);
  React.useEffect(() => tab.sandbox.watch(id), [tab, id]);
  const denial = tab.sandbox.denial(id);
  React.useEffect(() => {
    if (denial && tab.toReveal === id && node.clientHeight) {
      tab.toReveal = null;
      node.scrollIntoView({ block: 'nearest' });
    }
  });
  if (denial === undefined) {
    return <p className="pysb-note">Asking the kernel about a denial…</p>;
  }
  if (denial === null) {
    return <InertCard savedText={claimed(data, 'message')} />;
  }
  const View = node.matches('.jp-OutputArea .jp-OutputArea *') ? CapturedCard : Card;
  if (View === Card && denial.card !== id && cell && tab.shownIds(cell).includes(denial.card)) {
    return null; // It waited together with another, whose card shows both.
  }
  const card = <View tab={tab} denial={denial} cell={cell} />;
  return denial.notice ? <Notice denial={denial}>{card}</Notice> : card;
}
