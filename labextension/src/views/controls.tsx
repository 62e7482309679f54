import { Button, LabIcon } from '@jupyterlab/ui-components';
import { ISignal } from '@lumino/signaling';
import * as React from 'react';

import { Visible } from './text';

const ARMING_MILLISECONDS = 400;

export const shieldIcon = new LabIcon({
  name: 'pysb-kernel:shield',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    '<path class="jp-icon3" fill="#616161" fill-rule="evenodd" ' +
    'd="M12 1.5 3.5 4.7V11c0 5.3 3.4 9.6 8.5 11.5C17.1 20.6 20.5 16.3 20.5 11V4.7z' +
    'M12 3.7 18.5 6.1V11c0 4.2-2.5 7.6-6.5 9.3z"/></svg>'
});

/** For the side panel's tab, while the current tab is not a sandboxed notebook. */
export const noShieldIcon = new LabIcon({
  name: 'pysb-kernel:no-shield',
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24" fill="none">' +
    '<path class="jp-icon3" stroke="#616161" stroke-width="1.6" ' +
    'd="M12 2.5 4.5 5.4V11c0 4.8 3 8.6 7.5 10.4 4.5-1.8 7.5-5.6 7.5-10.4V5.4zM2 2l20 20"/></svg>'
});

export function Shield(): React.JSX.Element {
  return <shieldIcon.react tag="span" className="pysb-icon" />;
}

/** Keeps Enter and Space for a focused control, where the notebook would take them as commands. */
export const OWN_KEYS = { 'data-lm-suppress-shortcuts': 'true' };

/** For a container of controls: after a click in it, keys such as Shift+Enter go to the cells. */
export function givesFocusBack(tab: { focus(): void }) {
  const onClickCapture = ({ target, detail }: React.MouseEvent) => {
    // Whoever ticks a box with the keyboard is on the way to a button.
    if ((target as Element).closest(detail ? 'button, label, summary' : 'button')) {
      setTimeout(() => document.querySelector('.jp-Dialog') ?? tab.focus());
    }
  };
  return { ...OWN_KEYS, onClickCapture };
}

/** Render again when a signal fires: with `subject`, only if it names that or nothing. */
export function useSignal(signal: ISignal<unknown, unknown>, subject?: string): void {
  const [, render] = React.useReducer((count: number) => count + 1, 0);
  React.useEffect(() => {
    const slot = (_: unknown, named: unknown) => {
      if (subject === undefined || (named ?? subject) === subject) {
        render();
      }
    };
    signal.connect(slot);
    render(); // It may have fired between the first render and this effect.
    return () => void signal.disconnect(slot);
  }, [signal, subject]);
}

/**
 * False for a moment after `shown` changes. Cell code chooses when a denial appears, so a click
 * that was meant for what stood there before must not land on it.
 */
export function useArmed(shown: string): boolean {
  const [armedFor, setArmedFor] = React.useState<string | null>(null);
  React.useEffect(() => {
    const timer = setTimeout(() => setArmedFor(shown), ARMING_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [shown]);
  return armedFor === shown;
}

export interface Attempt {
  busy: boolean;
  /** The kernel's reason, if the last attempt failed. */
  failure: React.JSX.Element | null;
  start: (work: () => Promise<unknown>) => void;
}

export function useAttempt(): Attempt {
  const [busy, setBusy] = React.useState(false);
  const [reason, setReason] = React.useState('');
  const working = React.useRef(false); // A second click may come before the next render.
  const start = (work: () => Promise<unknown>) => {
    if (working.current) {
      return;
    }
    working.current = true;
    setBusy(true);
    setReason('');
    work()
      .catch((error: unknown) => setReason(reasonOf(error)))
      .finally(() => {
        working.current = false;
        setBusy(false);
      });
  };
  const failure = reason ? (
    <p className="pysb-failure" role="alert">
      <Visible text={reason} />
    </p>
  ) : null;
  return { busy, failure, start };
}

export function reasonOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function Action(props: {
  label: string;
  onClick: () => void;
  title?: string;
  primary?: boolean;
  disabled?: boolean;
}): React.JSX.Element {
  const { label, primary, onClick, ...button } = props;
  return (
    <Button
      type="button"
      className={`pysb-action${primary ? ' pysb-primary' : ''}`}
      // The second half of a double click would land on whatever has taken the button's place.
      onClick={event => event.detail < 2 && onClick()}
      {...button}
    >
      {label}
    </Button>
  );
}

export function Check(props: {
  checked: boolean;
  onChange: (checked: boolean) => void;
  children: React.ReactNode;
}): React.JSX.Element {
  const { checked, onChange, children } = props;
  return (
    <label className="pysb-check">
      <input type="checkbox" checked={checked} onChange={event => onChange(event.target.checked)} />
      <span>{children}</span>
    </label>
  );
}
