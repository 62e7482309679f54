import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ReactWidget } from '@jupyterlab/ui-components';
import { DisposableDelegate } from '@lumino/disposable';
import { Signal } from '@lumino/signaling';
import { Widget } from '@lumino/widgets';
import * as React from 'react';

import { addCommands } from './commands';
import { SandboxedNotebook } from './model/notebook';
import { Settings } from './model/settings';
import { Banner } from './views/banner';
import { noShieldIcon, shieldIcon } from './views/controls';
import { CurrentNotebook, CurrentView } from './views/current';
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
  optional: [ISettingRegistry, ICommandPalette, IStatusBar, ILayoutRestorer],
  activate
};

export default plugin;

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  registry: ISettingRegistry | null,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null
): void {
  const settings = new Settings();
  registry?.load(PLUGIN_ID).then(stored => settings.follow(stored), console.error);

  const notebooks = new WeakMap<Widget, SandboxedNotebook>();
  const changed = new Signal<unknown, void>(app);
  // The tracker keeps the last notebook while a console or an editor, with its own kernel, is used.
  const current: CurrentNotebook = {
    get: () => (app.shell.currentWidget ? notebooks.get(app.shell.currentWidget) : undefined),
    changed
  };
  app.shell.currentChanged?.connect(() => changed.emit());
  tracker.currentChanged.connect(() => changed.emit());
  const openPanel = () => app.shell.activateById(PANEL_ID);

  const side = sidePanel(current);
  const showConfinement = () => {
    side.title.icon = current.get()?.sandbox.description ? shieldIcon : noShieldIcon;
  };
  changed.connect(showConfinement);

  app.docRegistry.addWidgetExtension('Notebook', {
    createNew: (panel: NotebookPanel) => {
      const notebook = new SandboxedNotebook(panel, settings);
      notebooks.set(panel, notebook);
      notebook.sandbox.changed.connect(showConfinement);
      equip(notebook, openPanel);
      return new DisposableDelegate(() => notebook.dispose());
    }
  });
  addCommands(app.commands, palette, current, openPanel);

  app.shell.add(side, 'right', { rank: 200 });
  restorer?.add(side, PANEL_ID);

  const status = new CurrentView(current, notebook =>
    notebook ? <Status sandbox={notebook.sandbox} openPanel={openPanel} /> : null
  );
  statusBar?.registerStatusItem(PLUGIN_ID, { item: status, align: 'left', rank: 2 });
}

function sidePanel(current: CurrentNotebook): CurrentView {
  const side = new CurrentView(current, notebook =>
    notebook ? <Panel notebook={notebook} /> : <NoSandbox />
  );
  side.id = PANEL_ID;
  side.title.icon = noShieldIcon;
  side.title.caption = 'Sandbox';
  side.addClass('pysb-SidePanel');
  return side;
}

/** Give one notebook its cards, strips, banner and toolbar button. */
function equip(notebook: SandboxedNotebook, openPanel: () => void): void {
  const { panel, sandbox } = notebook;
  panel.content.rendermime.addFactory(denialRenderers(notebook));
  addStrips(notebook);
  addBanner(notebook, openPanel);
  // Notebook 7 has no status bar.
  const button = ReactWidget.create(<Status sandbox={sandbox} openPanel={openPanel} />);
  if (!panel.toolbar.insertBefore('kernelName', 'pysb', button)) {
    panel.toolbar.addItem('pysb', button);
  }
  sandbox.changed.connect(() => panel.toggleClass('pysb-sandboxed', !!sandbox.description));
  // The profile file may have been edited in another tab.
  panel.node.addEventListener('focusin', event => {
    if (!panel.node.contains(event.relatedTarget as Node | null)) {
      sandbox.refresh();
    }
  });
}

function addBanner(notebook: SandboxedNotebook, openPanel: () => void): void {
  const { contentHeader } = notebook.panel;
  const banner = ReactWidget.create(<Banner notebook={notebook} openPanel={openPanel} />);
  banner.addClass('pysb-BannerHolder');
  contentHeader.addWidget(banner);
  // The header's layout knows nothing of text: it goes by its children's minimum heights.
  const observer = new ResizeObserver(() => {
    banner.node.style.minHeight = `${banner.node.firstElementChild?.clientHeight ?? 0}px`;
    contentHeader.fit();
  });
  const watch = () =>
    banner.node.firstElementChild && observer.observe(banner.node.firstElementChild);
  new MutationObserver(watch).observe(banner.node, { childList: true });
  banner.disposed.connect(() => observer.disconnect());
}
