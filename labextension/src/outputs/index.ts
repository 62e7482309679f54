import { IRenderMimeRegistry } from '@jupyterlab/rendermime';

import { drawFilteredCharts } from './charts';
import { copyFromDiagram } from './diagrams';
import { growFrame } from './frames';

// As the extension loads, since consoles show outputs too.
document.addEventListener('click', copyFromDiagram);
window.addEventListener('message', growFrame);

/** Do with installed code what an output's own script would have done. */
export function addOutputRenderers(rendermime: IRenderMimeRegistry): void {
  drawFilteredCharts(rendermime);
}
