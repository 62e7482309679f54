/** Version 1 of the host's comm, as docs/extension.md describes it. */

export const COMM_TARGET = 'pysb';
export const PROTOCOL_VERSION = 1;
export const DENIAL_MIME_TYPE = 'application/vnd.pysb.denial+json';
export const MAX_IDS_PER_REQUEST = 500;

export type Scope = 'once' | 'session' | 'saved';
export type Risk = 'low' | 'medium' | 'high';

/** A denial as the live kernel knows it. What an output claims never has this type. */
export interface Denial {
  id: string;
  kind: string;
  action: string;
  target: string;
  profile: string;
  rule: string | null;
  line: number | null;
  message: string;
  risk: Risk;
  count: number;
  status: 'open' | 'held' | 'accepted' | 'refused';
  /** The rule for the file's whole folder, where the denial can be widened. */
  folder_rule: string | null;
  /** Why this kernel would not accept the rule. */
  obstacle: string | null;
  /** `continued`: the call was held, and went on. */
  accepted: { scope: Scope; rule: string; continued: boolean } | null;
}

export interface Budgets {
  seconds: number | null;
  iterations: number | null;
  memory: number | null;
}

export interface Profile {
  name: string;
  selectable: boolean;
  rules: { rule: string; origin: string }[];
  budgets: Budgets;
}

export interface Proposal {
  profile: string;
  rules: string[];
  diff: string;
}

export interface Description {
  provider: string;
  /** Why no cell can run, while the profile file is invalid. */
  problem: string | null;
  file: string | null;
  /** Set while the file waits for trust. The digest covers exactly what `would_grant` shows. */
  untrusted: { digest: string; would_grant: string[] } | null;
  default: string | null;
  pinned: boolean;
  profiles: Profile[];
  grants: { profile: string; rule: string }[];
  held: string[];
  may_learn: boolean;
  learning: boolean;
  proposals: Proposal[];
}

export interface LogEntry {
  time: string;
  event: string;
  [field: string]: unknown;
}

/** `metadata.pysb` of an execute_reply. */
export interface CellReport {
  profile: string;
  usage: Partial<Record<'wall_seconds' | 'iterations' | 'peak_memory_bytes', number | null>>;
}

/** Each operation's arguments, and its answer. */
export interface Operations {
  subscribe: [object, object];
  describe: [object, Description];
  denials: [{ ids: string[] }, { denials: Denial[] }];
  accept: [{ id: string; scope: Scope; folder: boolean }, object];
  refuse: [{ id: string }, object];
  revoke: [{ profile: string; rule: string }, object];
  trust: [{ digest: string }, object];
  learn: [{ on: boolean }, object];
  accept_proposals: [{ scope: Scope; rules: Record<string, string[]> }, object];
  log: [{ filter: string; limit: number }, { entries: LogEntry[] }];
}
