import { isCodeCellModel } from '@jupyterlab/cells';
import { NotebookPanel } from '@jupyterlab/notebook';
import { Kernel, KernelMessage } from '@jupyterlab/services';

/** The host puts this in the metadata of a display that it keeps. No worker can send it. */
const MARK = 'application/vnd.pysb.withheld';

type Mark = { id?: unknown; level?: unknown } | null | undefined;

/**
 * Show a withheld output once it is accepted, where JupyterLab drops the host's update: in a
 * cell's result, and in any output after the page was reloaded.
 */
export function showAcceptedOutputs(panel: NotebookPanel): void {
  const onMessage = (_: Kernel.IKernelConnection, message: KernelMessage.IIOPubMessage) => {
    if (KernelMessage.isUpdateDisplayDataMsg(message) && message.content.metadata[MARK]) {
      update(panel, message.content);
    }
  };
  // This signal comes after JupyterLab's own handling, so no output runs twice.
  const listen = () => panel.sessionContext.session?.kernel?.iopubMessage.connect(onMessage, panel);
  panel.sessionContext.kernelChanged.connect(listen, panel);
  listen();
}

function update(
  panel: NotebookPanel,
  { data, metadata }: KernelMessage.IUpdateDisplayDataMsg['content']
): void {
  const wanted = metadata[MARK] as Mark;
  for (const cell of panel.model?.cells ?? []) {
    if (!isCodeCellModel(cell)) {
      continue;
    }
    for (let index = 0; index < cell.outputs.length; index++) {
      const output = cell.outputs.get(index);
      const mark = output.metadata[MARK] as Mark;
      if (mark && mark.id === wanted?.id && mark.level !== wanted?.level) {
        cell.outputs.set(index, { ...output.toJSON(), data, metadata });
      }
    }
  }
}
