import { IRenderMime, IRenderMimeRegistry } from '@jupyterlab/rendermime';
import type { Result } from 'vega-embed';

import { confinedView, NO_LOADER } from './confinedView';

const MIME_TYPES = [3, 4, 5].map(major => `application/vnd.vegalite.v${major}+json`);
const EMBED_OPTIONS = 'actions downloadFileName padding renderer scaleFactor theme'.split(' ');

interface Spec {
  usermeta?: { sandboxed?: unknown; embedOptions?: object };
}

/**
 * The host marks each chart that it has filtered. Those are drawn here, in a view that loads
 * nothing even if the filter has missed something, and with Vega-Lite 6, for which Altair writes.
 * Any other chart is trusted or from another kernel, and is left to JupyterLab.
 */
export function drawFilteredCharts(rendermime: IRenderMimeRegistry): void {
  for (const mimeType of MIME_TYPES) {
    const builtIn = rendermime.getFactory(mimeType);
    if (!builtIn) {
      continue;
    }
    const createRenderer = (options: IRenderMime.IRendererOptions) => {
      const renderer = builtIn.createRenderer(options);
      const renderOther = renderer.renderModel.bind(renderer);
      const chart = new Chart(renderer, mimeType);
      renderer.renderModel = model =>
        (model.data[mimeType] as Spec | null)?.usermeta?.sandboxed
          ? chart.draw(model)
          : renderOther(model);
      return renderer;
    };
    rendermime.addFactory(
      { safe: builtIn.safe, mimeTypes: [mimeType], createRenderer },
      rendermime.getRank(mimeType)
    );
  }
}

class Chart {
  constructor(
    private readonly renderer: IRenderMime.IRenderer,
    private readonly mimeType: string
  ) {
    renderer.disposed.connect(() => this.drawn?.finalize());
  }

  async draw(model: IRenderMime.IMimeModel): Promise<void> {
    const source = JSON.stringify(model.data[this.mimeType]);
    if (source === this.source) {
      return;
    }
    this.source = source;
    const { default: embed, vega } = await import('vega-embed');
    if (source !== this.source) {
      return;
    }
    const element = this.freshElement();
    const spec = JSON.parse(source) as Spec;
    const hints = model.metadata[this.mimeType] as { embed_options?: object } | undefined;
    // The other options could have the chart patched, or read as Vega.
    const options = Object.entries({ ...hints?.embed_options, ...spec.usermeta?.embedOptions });
    spec.usermeta = {
      embedOptions: Object.fromEntries(options.filter(([key]) => EMBED_OPTIONS.includes(key)))
    };
    const drawn = await embed(element, spec, {
      mode: 'vega-lite',
      ast: true,
      loader: NO_LOADER,
      viewClass: confinedView(vega)
    });
    this.drawn = drawn;
    for (const menu of element.querySelectorAll<HTMLElement>('details, summary')) {
      menu.style.position = 'relative';
    }
    // For exports and viewers that cannot draw a chart.
    const picture = (await drawn.view.toImageURL('png')).split(',')[1];
    if (picture && source === this.source && !model.data['image/png']) {
      model.setData({ data: { ...model.data, 'image/png': picture } });
    }
  }

  /** Laid out as Altair's own HTML is. */
  private freshElement(): HTMLElement {
    this.drawn?.finalize();
    const element = document.createElement('div');
    element.style.cssText = 'width: 100%; display: flex';
    this.renderer.removeClass('jp-RenderedVegaCommon5');
    this.renderer.addClass('jp-RenderedHTMLCommon');
    this.renderer.node.replaceChildren(element);
    return element;
  }

  private source = '';
  private drawn: Result | undefined;
}
