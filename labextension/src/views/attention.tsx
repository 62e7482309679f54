import { Notification } from '@jupyterlab/apputils';
import { Signal } from '@lumino/signaling';
import * as React from 'react';

import { Denial } from '../model/protocol';
import { SandboxedTab } from '../model/tab';
import { useSignal } from './controls';
import { baseName, counted, visibleString } from './text';
import { attempted } from './wording';

const TAB_CLASS = 'pysb-mod-waiting';
const TITLE_MARK = '● Waiting for you · ';
const MAX_TARGET_LENGTH = 60;

interface Question {
  tab: SandboxedTab;
  denial: Denial;
}

/** Makes a waiting question hard to miss, whichever tab or window is in front. */
export class Attention {
  /** `show` brings a question's card before the person. */
  constructor(private readonly show: (question: Question) => void) {
    // JupyterLab writes the page's title whenever the current tab changes.
    const changes = { childList: true, characterData: true, subtree: true };
    const title = document.querySelector('title') ?? document.head;
    new MutationObserver(() => this.markThePage()).observe(title, changes);
  }

  readonly changed = new Signal<this, void>(this);

  /** By the id of their card, since a notebook and a console may share a kernel. */
  questions = new Map<string, Question>();

  follow(tab: SandboxedTab): void {
    this.tabs.add(tab);
    tab.sandbox.changed.connect(this.update, this);
    tab.widget.disposed.connect(() => {
      this.tabs.delete(tab);
      this.update();
    });
  }

  showOldest(): void {
    const [question] = this.questions.values();
    if (question) {
      this.show(question);
    }
  }

  private update(): void {
    this.questions = new Map();
    for (const tab of this.tabs) {
      const { questions } = tab.sandbox;
      markTheTab(tab, questions.length > 0);
      for (const denial of questions) {
        const hasCard = tab.cells.some(cell => tab.shownIds(cell).includes(denial.card));
        if (hasCard || !this.questions.has(denial.card)) {
          this.questions.set(denial.card, { tab, denial });
        }
      }
    }
    this.notify();
    this.markThePage();
    this.changed.emit();
  }

  private notify(): void {
    for (const [card, notification] of this.notifications) {
      if (!this.questions.has(card)) {
        Notification.dismiss(notification);
        this.notifications.delete(card);
      }
    }
    for (const [card, question] of this.questions) {
      if (!this.notifications.has(card)) {
        const callback = () => this.show(this.questions.get(card) ?? question);
        const actions = [{ label: 'Show', callback }];
        const id = Notification.warning(inWords(question), { autoClose: false, actions });
        this.notifications.set(card, id);
      }
    }
  }

  private markThePage(): void {
    const wanted = (this.questions.size ? TITLE_MARK : '') + document.title.replace(TITLE_MARK, '');
    if (document.title !== wanted) {
      document.title = wanted;
    }
  }

  private readonly tabs = new Set<SandboxedTab>();
  private readonly notifications = new Map<string, string>();
}

function markTheTab({ widget: { title } }: SandboxedTab, isWaiting: boolean): void {
  if (title.className.includes(TAB_CLASS) !== isWaiting) {
    const others = title.className.replace(` ${TAB_CLASS}`, '');
    title.className = isWaiting ? `${others} ${TAB_CLASS}` : others;
  }
}

function inWords({ tab, denial }: Question): string {
  const target = denial.kind === 'file' ? baseName(denial.target) : denial.target;
  const short =
    target.length > MAX_TARGET_LENGTH ? `${target.slice(0, MAX_TARGET_LENGTH)}…` : target;
  return visibleString(`${tab.name} is waiting for you. May it ${attempted(denial)} ${short}?`);
}

/** For the status bar. It counts the questions of every tab. */
export function Waiting({ attention }: { attention: Attention }): React.JSX.Element | null {
  useSignal(attention.changed);
  const { size } = attention.questions;
  return size ? (
    <button
      type="button"
      className="pysb-waiting"
      title="A cell is paused until you answer. Click to go to the question."
      onClick={() => attention.showOldest()}
    >
      {counted(size, 'question')} waiting
    </button>
  ) : null;
}
