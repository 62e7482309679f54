import { Denial, Risk, Scope } from '../model/protocol';

export const SCOPES: Record<Scope, { label: string; hint: string; done: string }> = {
  once: {
    label: 'Allow once',
    hint: 'Allow it for the waiting call, or else for the next run of this cell',
    done: 'Allowed once'
  },
  session: {
    label: 'For this session',
    hint: 'Allow it until the kernel restarts or you revoke it',
    done: 'Allowed for this session'
  },
  saved: {
    label: 'Save to profile',
    hint: 'Add the rule to the profile file',
    done: 'Saved to the profile'
  }
};

export const SCOPE_ORDER: Scope[] = ['once', 'session', 'saved'];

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
  ['import', 'Code could use all that this module offers, inside the same sandbox.'],
  ['api', 'Code could make this sensitive call, inside the same sandbox.'],
  ['language', 'Code could use more of Python than this profile was written for.'],
  ['budget', 'Code could use more of this machine before it is stopped.'],
  ['output', 'Output could do more in your browser; unfiltered, it acts with your Jupyter login.'],
  ['profile', 'The cell would get all that this other profile grants.']
]);

const PAST_THE_LANGUAGE_RULES = 'It also leads past the rules on imports, calls and syntax.';
const WHY_HIGH = new Map([
  ['file', 'Such a path can hold credentials, settings or system files.'],
  ['net', 'It reaches into this machine or its network, or is more than a connection out.'],
  ['import', PAST_THE_LANGUAGE_RULES],
  ['language', PAST_THE_LANGUAGE_RULES]
]);

export function whyHigh(denial: Denial): string {
  return WHY_HIGH.get(denial.kind) ?? '';
}

/** What accepting would let code do, in plain words. */
export function consequence(denial: Denial, folder: boolean): string {
  if (denial.kind !== 'file') {
    return CONSEQUENCES.get(denial.kind) ?? '';
  }
  const verb = denial.rule?.startsWith('expose-ro=') ? 'read' : 'read, change or delete';
  return `Code could ${verb} ${folder ? 'any file in this folder' : 'what is at this path'}.`;
}

export function headline({ status, accepted }: Denial): string {
  if (status === 'accepted' && accepted) {
    return SCOPES[accepted.scope].done;
  }
  return HEADLINES[status];
}
