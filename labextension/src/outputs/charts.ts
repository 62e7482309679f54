import { IRenderMime, IRenderMimeRegistry } from '@jupyterlab/rendermime';
import type { Result, VisualizationSpec } from 'vega-embed';

const MIME_TYPE = 'application/vnd.vegalite.v5+json';
const NEWER = /\/vega-lite\/v6[\d.]*\.json$/;

/**
 * The host sends Altair's charts under the type that JupyterLab draws, with Vega-Lite 5.6. That
 * ignores options which came later, so a chart that was written for version 6 is drawn here.
 */
export function drawNewerCharts(rendermime: IRenderMimeRegistry): void {
  const builtIn = rendermime.getFactory(MIME_TYPE);
  if (!builtIn) {
    return;
  }
  const createRenderer = (options: IRenderMime.IRendererOptions) => {
    const renderer = builtIn.createRenderer(options);
    const renderOlder = renderer.renderModel.bind(renderer);
    const chart = new Chart(renderer);
    renderer.renderModel = model => (isOurs(model) ? chart.draw(model) : renderOlder(model));
    return renderer;
  };
  rendermime.addFactory(
    { safe: builtIn.safe, mimeTypes: [MIME_TYPE], createRenderer },
    rendermime.getRank(MIME_TYPE)
  );
}

/** One that names an address came unfiltered, and is left to JupyterLab, which can resolve it. */
function isOurs(model: IRenderMime.IMimeModel): boolean {
  const spec = model.data[MIME_TYPE] as Record<string, unknown> | null;
  const options = JSON.stringify(spec, (key, value: unknown) =>
    key === 'datasets' || key === 'values' ? undefined : value
  );
  return NEWER.test(String(spec?.$schema)) && !/"(url|href)":/.test(options);
}

class Chart {
  constructor(private readonly renderer: IRenderMime.IRenderer) {
    renderer.disposed.connect(() => this.drawn?.finalize());
  }

  async draw(model: IRenderMime.IMimeModel): Promise<void> {
    const source = JSON.stringify(model.data[MIME_TYPE]);
    if (source === this.source) {
      return;
    }
    this.source = source;
    const { default: embed } = await import('vega-embed');
    if (source !== this.source) {
      return;
    }
    const element = this.freshElement();
    const drawn = await embed(element, JSON.parse(source) as VisualizationSpec, {
      mode: 'vega-lite',
      // The host has checked the chart. These two hold if it has missed something.
      ast: true,
      loader: { load: refuse, sanitize: refuse, http: refuse, file: refuse }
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

function refuse(): Promise<never> {
  return Promise.reject(new Error('This chart may load nothing.'));
}
