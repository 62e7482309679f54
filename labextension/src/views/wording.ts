import { Choice, Denial, Risk, Scope } from '../model/protocol';

export const SCOPES: Record<Scope, { label: string; hint: string; done: string }> = {
  once: {
    label: 'Allow once',
    hint: 'Allow it for this run of the cell, or for the next if the cell has ended',
    done: 'Allowed once'
  },
  session: {
    label: 'Allow for this session',
    hint: 'Allow it until the kernel restarts or you revoke it',
    done: 'Allowed for this session'
  },
  saved: {
    label: 'Save to profile',
    hint: 'Add the rule to the profile file',
    done: 'Saved to the profile'
  }
};

export const SCOPE_ORDER: Scope[] = ['session', 'once', 'saved'];

export const RISKS: Record<Risk, string> = {
  low: 'Low risk',
  medium: 'Medium risk',
  high: 'High risk'
};

const HEADLINES: Record<Denial['status'], string> = {
  open: 'Denied',
  held: 'Waiting for you',
  accepted: 'Allowed',
  allowed: 'Allowed by another rule',
  revoked: 'Allowed, then revoked'
};

const CONSEQUENCES = new Map([
  ['net', 'Code could send this host anything it can read, and fetch from it.'],
  ['exec', 'Code could run this program, inside the same sandbox.'],
  ['device', 'Code could use this device, and reach its driver in the kernel.'],
  ['env', 'Code could read the value that this variable has outside the sandbox.'],
  ['import', 'Code could use all that this module offers, inside the same sandbox.'],
  ['api', 'Code could make this sensitive call, inside the same sandbox.'],
  ['language', 'Code could use more of Python than this profile was written for.'],
  ['budget', 'Code could use more of this machine before it is stopped.'],
  ['profile', 'The cell would get all that this other profile grants.']
]);

const OUTPUT_CONSEQUENCES = new Map([
  ['outputs=safe', 'Output could hold cleaned HTML, charts and widgets, which load nothing.'],
  [
    'outputs=scripts',
    'Script would run sealed off from the notebook and your login, but could send data away in a host name.'
  ],
  ['outputs=trusted', 'Output would be unfiltered, and could act with your Jupyter login.']
]);

const PAST_THE_LANGUAGE_RULES = 'It also leads past the rules on imports, calls and syntax.';
const WHY_HIGH = new Map([
  ['file', 'Such a path can hold credentials, settings or system files.'],
  ['net', 'It reaches into this machine or its network, or is more than a connection out.'],
  ['env', 'Such a variable often holds a password or a key.'],
  ['import', PAST_THE_LANGUAGE_RULES],
  ['language', PAST_THE_LANGUAGE_RULES]
]);

export function whyHigh(denial: Denial): string {
  return WHY_HIGH.get(denial.kind) ?? '';
}

/** What accepting would let code do, in plain words. */
export function consequence(denial: Denial, { rules }: Choice): string {
  if (denial.kind === 'output') {
    return OUTPUT_CONSEQUENCES.get(rules[0] ?? '') ?? '';
  }
  const isFolder = rules.some(rule => denial.target.startsWith(`${rule.replace(/^.*?=/, '')}/`));
  if (denial.kind === 'exec' && isFolder) {
    return 'Code could run the programs in this folder, inside the same sandbox.';
  }
  if (denial.kind !== 'file') {
    return CONSEQUENCES.get(denial.kind) ?? '';
  }
  const verb = rules.some(rule => rule.startsWith('expose-rw='))
    ? 'read, change or delete'
    : 'read';
  return `Code could ${verb} ${rules.length > 1 ? 'the files in these folders' : isFolder ? 'the files in this folder' : 'what is at this path'}.`;
}

export const SHOW_ONCE = {
  label: 'Show this output',
  hint: 'Show it now, without running the cell again, and allow nothing else'
};

export const DISPLAY_GONE =
  'The kernel no longer keeps the withheld output, so the cell must run again to show it.';

/** What was attempted, up to its target. */
export function attempted({ kind, action }: Denial): string {
  return kind === 'env' ? `${action} the environment variable` : action;
}

export function headline({ status, accepted, kind, notice, refused }: Denial): string {
  if (status === 'open' && refused) {
    return 'You refused';
  }
  if (status === 'open' && (notice || kind === 'env')) {
    return 'Withheld'; // The code went on without it.
  }
  if (status === 'accepted' && accepted) {
    return SCOPES[accepted.scope].done;
  }
  return HEADLINES[status];
}
