import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { ConsolePanel, IConsoleTracker } from '@jupyterlab/console';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ReactWidget } from '@jupyterlab/ui-components';
import { Signal } from '@lumino/signaling';
import { Widget } from '@lumino/widgets';
import * as React from 'react';

import { addCommands } from './commands';
import { SandboxedConsole } from './model/console';
import { SandboxedNotebook } from './model/notebook';
import { stopNamePrefetch } from './model/prefetch';
import { ResumedRuns } from './model/resumed';
import { Settings } from './model/settings';
import { SandboxedTab } from './model/tab';
import { showAcceptedOutputs } from './model/withheld';
import { addOutputRenderers } from './outputs';
import { addUndo, followInterrupts } from './undo';
import { Attention, Waiting } from './views/attention';
import { addBanner } from './views/banner';
import { noShieldIcon, shieldIcon } from './views/controls';
import { CurrentTab, CurrentView } from './views/current';
import { NoSandbox, Panel } from './views/panel';
import { denialRenderers } from './views/renderer';
import { Status } from './views/status';
import { addStrips } from './views/strip';

const PLUGIN_ID = 'pysb-kernel:plugin';
const PANEL_ID = 'pysb-panel';

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: 'Shows the denials of Python (sandboxed), and lets a person accept their rules.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [IConsoleTracker, ISettingRegistry, ICommandPalette, IStatusBar, ILayoutRestorer],
  activate
};

export default plugin;

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  consoles: IConsoleTracker | null,
  registry: ISettingRegistry | null,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null
): void {
  const settings = new Settings();
  registry?.load(PLUGIN_ID).then(stored => settings.follow(stored), console.error);

  stopNamePrefetch();

  const tabs = new Map<Widget, SandboxedTab>();
  const changed = new Signal<unknown, void>(app);
  const current: CurrentTab = {
    get: () => (app.shell.currentWidget ? tabs.get(app.shell.currentWidget) : undefined),
    changed
  };
  // While the profile file is edited in another tab, the panel goes on showing what it does.
  let last: SandboxedTab | undefined;
  const latest: CurrentTab = {
    get: () => (last = current.get() ?? (last?.widget.isDisposed ? undefined : last)),
    changed
  };
  changed.connect(() => void latest.get());
  app.shell.currentChanged?.connect(() => changed.emit());
  tracker.currentChanged.connect(() => changed.emit());
  app.serviceManager.contents.fileChanged.connect((_, { newValue }) => {
    if (newValue?.type !== 'notebook') {
      tabs.forEach(tab => tab.sandbox.refresh());
    }
  });

  const side = sidePanel(latest, current);
  const openPanel = () => app.shell.activateById(PANEL_ID);
  const showConfinement = () => {
    side.title.icon = current.get()?.sandbox.description ? shieldIcon : noShieldIcon;
  };
  changed.connect(showConfinement);
  const attention = new Attention(({ tab, denial }) => {
    app.shell.activateById(tab.widget.id);
    if (!tab.reveal(denial.card)) {
      openPanel();
    }
  });

  const serve = (tab: SandboxedTab) => {
    tabs.set(tab.widget, tab);
    tab.sandbox.changed.connect(showConfinement);
    attention.follow(tab);
    equipTab(tab, openPanel);
    tab.widget.disposed.connect(() => {
      tabs.delete(tab.widget);
      tab.dispose();
      changed.emit();
    });
    changed.emit();
  };
  app.docRegistry.addWidgetExtension('Notebook', {
    createNew: (panel: NotebookPanel) => {
      const notebook = new SandboxedNotebook(panel, settings);
      serve(notebook);
      equip(notebook, openPanel);
    }
  });
  const serveConsole = (panel: ConsolePanel) => {
    const tab = new SandboxedConsole(panel, settings);
    panel.console.rendermime.addFactory(denialRenderers(tab));
    addOutputRenderers(panel.console.rendermime);
    serve(tab);
  };
  consoles?.forEach(serveConsole);
  consoles?.widgetAdded.connect((_, panel) => serveConsole(panel));
  addCommands(app.commands, palette, current, openPanel);
  followInterrupts(app.commands, current);

  app.shell.add(side, 'right', { rank: 200 });
  restorer?.add(side, PANEL_ID);

  const status = new CurrentView(current, tab =>
    tab ? <Status sandbox={tab.sandbox} openPanel={openPanel} /> : null
  );
  statusBar?.registerStatusItem(PLUGIN_ID, { item: status, align: 'left', rank: 2 });
  const waiting = ReactWidget.create(<Waiting attention={attention} />);
  statusBar?.registerStatusItem(`${PLUGIN_ID}:waiting`, { item: waiting, align: 'left', rank: 3 });
}

function sidePanel(shown: CurrentTab, current: CurrentTab): CurrentView {
  const side = new CurrentView(shown, tab =>
    tab ? <Panel tab={tab} isCurrent={tab === current.get()} /> : <NoSandbox />
  );
  side.id = PANEL_ID;
  side.title.icon = noShieldIcon;
  side.title.caption = 'Sandbox';
  side.addClass('pysb-SidePanel');
  return side;
}

/** What notebooks and consoles have alike. */
function equipTab(tab: SandboxedTab, openPanel: () => void): void {
  const { widget, sandbox } = tab;
  addBanner(tab, openPanel);
  sandbox.changed.connect(() => widget.toggleClass('pysb-sandboxed', !!sandbox.description));
  // The profile file may have been edited outside JupyterLab.
  widget.node.addEventListener('focusin', event => {
    if (!widget.node.contains(event.relatedTarget as Node | null)) {
      sandbox.refresh();
    }
  });
}

/** Give one notebook its cards, strips and toolbar button. */
function equip(notebook: SandboxedNotebook, openPanel: () => void): void {
  const { panel, sandbox } = notebook;
  panel.content.rendermime.addFactory(denialRenderers(notebook));
  addOutputRenderers(panel.content.rendermime);
  showAcceptedOutputs(panel);
  new ResumedRuns(notebook);
  addStrips(notebook);
  addUndo(notebook);
  // Notebook 7 has no status bar.
  const button = ReactWidget.create(<Status sandbox={sandbox} openPanel={openPanel} inToolbar />);
  if (!panel.toolbar.insertBefore('kernelName', 'pysb', button)) {
    panel.toolbar.addItem('pysb', button);
  }
}
