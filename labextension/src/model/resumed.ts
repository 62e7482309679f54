import { ICodeCellModel, isCodeCellModel } from '@jupyterlab/cells';
import { KernelMessage } from '@jupyterlab/services';

import { SandboxedNotebook } from './notebook';
import { DENIAL_MIME_TYPE } from './protocol';

const OUTPUT_TYPES = ['stream', 'display_data', 'execute_result', 'error'];

/** Two views of one notebook share its cells, so only one of them may write there. */
const served = new WeakMap<object, SandboxedNotebook>();

/**
 * Take up a run that was waiting for an answer when the page was loaded. JupyterLab drops the
 * outputs of requests that an earlier page sent, so the cell would look as if it never ran, and
 * so would the rest of a Run All.
 */
export class ResumedRuns {
  constructor(private readonly notebook: SandboxedNotebook) {
    notebook.sandbox.changed.connect(this.lookForWaitingCell, this);
    notebook.session.iopubMessage.connect(this.onMessage, this);
  }

  private lookForWaitingCell(): void {
    const { sandbox, runs, panel } = this.notebook;
    const waiting = sandbox.description?.waiting_cell;
    const questions = sandbox.questions.filter(denial => denial.status === 'held');
    if (!sandbox.description) {
      this.end();
      this.previous = null;
    }
    // In a shared notebook, the page that ran the cell may still be writing its outputs.
    if (!waiting || !questions.length || runs.last(waiting.id) || panel.model?.collaborative) {
      return;
    }
    const cell = this.notebook.cells.find(({ model }) => model.id === waiting.id);
    if (!cell || !isCodeCellModel(cell.model) || this.current || !this.takeTheNotebook()) {
      return;
    }
    this.begin(cell.model, waiting.execution_count);
    const shown = this.notebook.shownIds(cell);
    for (const { card, message } of questions.filter(({ card }) => !shown.includes(card))) {
      const data = { [DENIAL_MIME_TYPE]: { id: card, message }, 'text/plain': message };
      cell.model.outputs.add({ output_type: 'display_data', data, metadata: {} });
    }
    this.notebook.reveal(questions[0]?.card ?? '');
  }

  private takeTheNotebook(): boolean {
    const { context } = this.notebook.panel;
    if (served.get(context)?.panel.isDisposed ?? true) {
      served.set(context, this.notebook);
    }
    return served.get(context) === this.notebook;
  }

  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    const parent = message.parent_header as Partial<KernelMessage.IHeader>;
    const type = message.header.msg_type;
    if (parent.msg_type !== 'execute_request' || !(this.current || this.previous)) {
      return;
    }
    if (parent.session === this.notebook.session.session?.kernel?.clientId) {
      return;
    }
    const outputs = this.current?.model.outputs;
    const { transient } = message.content as { transient?: { display_id?: string } };
    const displayId = transient?.display_id;
    if (KernelMessage.isExecuteInputMsg(message)) {
      this.beginNext(message.content.code, message.content.execution_count);
    } else if (KernelMessage.isStatusMsg(message) && message.content.execution_state === 'idle') {
      this.end();
    } else if (KernelMessage.isClearOutputMsg(message)) {
      outputs?.clear(message.content.wait);
      this.displays.clear();
    } else if (OUTPUT_TYPES.includes(type)) {
      outputs?.add({ ...(message.content as object), output_type: type });
      if (displayId && outputs) {
        this.displays.set(displayId, { outputs, index: outputs.length - 1 });
      }
    } else if (KernelMessage.isUpdateDisplayDataMsg(message)) {
      const { data, metadata } = message.content;
      const { outputs, index = Infinity } = this.displays.get(displayId ?? '') ?? {};
      if (outputs && index < outputs.length && outputs.get(index).type === 'display_data') {
        outputs.set(index, { output_type: 'display_data', data, metadata });
      }
    }
  }

  /** Run All goes down the notebook, so the next request is the next cell that has any code. */
  private beginNext(code: string, count: number | null): void {
    const cells = [...(this.notebook.panel.model?.cells ?? [])];
    const next = cells
      .slice(cells.findIndex(model => model === this.previous) + 1)
      .filter(isCodeCellModel)
      .find(model => model.sharedModel.getSource().trim());
    this.previous = null;
    if (next?.sharedModel.getSource() === code) {
      next.outputs.clear();
      this.begin(next, count);
    }
  }

  private begin(model: ICodeCellModel, count: number | null): void {
    if (model.executionCount !== null) {
      model.clearExecution(); // What was saved is of an earlier run.
    }
    model.executionState = 'running';
    this.current = { model, count };
  }

  private end(): void {
    if (this.current) {
      const { model, count } = this.current;
      this.current = null;
      this.previous = model;
      if (!model.isDisposed) {
        model.executionCount = count;
        model.executionState = 'idle';
      }
      this.notebook.sandbox.refresh();
    }
  }

  private current: { model: ICodeCellModel; count: number | null } | null = null;
  private readonly displays = new Map<
    string,
    { outputs: ICodeCellModel['outputs']; index: number }
  >();
  private previous: ICodeCellModel | null = null;
}
