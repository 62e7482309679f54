import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Signal } from '@lumino/signaling';

/** The properties of schema/plugin.json. */
interface Values {
  badges: 'always' | 'selected' | 'never';
  showBudgets: boolean;
  runAgain: boolean;
  logEntries: number;
}

export class Settings {
  readonly changed = new Signal<this, void>(this);

  values: Values = { badges: 'always', showBudgets: true, runAgain: true, logEntries: 200 };

  follow(stored: ISettingRegistry.ISettings): void {
    const load = () => this.apply(stored.composite);
    this.stored = stored;
    stored.changed.connect(load);
    load();
  }

  setRunAgain(runAgain: boolean): void {
    this.apply({ runAgain });
    void this.stored?.set('runAgain', runAgain);
  }

  private apply(values: Partial<Values>): void {
    this.values = { ...this.values, ...values };
    this.changed.emit();
  }

  private stored: ISettingRegistry.ISettings | null = null;
}
