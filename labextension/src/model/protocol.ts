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
  /** `allowed`: another rule, accepted or written since, has made this one needless. */
  status: 'open' | 'held' | 'accepted' | 'allowed' | 'revoked';
  /** The rule for the file's whole folder, where that could be accepted. */
  folder: { rule: string; risk: Risk } | null;
  /** Why this kernel would not accept the rule. */
  obstacle: string | null;
  accepted: { scope: Scope; rule: string } | null;
  /** The call was held, and went on. */
  continued: boolean;
}

/** A rule with the kernel's word on its risk. Lists of them come with the riskiest first. */
export interface RatedRule {
  rule: string;
  risk: Risk;
  reason: string;
}

/** What an untrusted file would grant. `profiles` is empty for what holds for the whole file. */
export interface Grant extends RatedRule {
  profiles: string[];
}

export interface Profile {
  name: string;
  selectable: boolean;
  rules: (RatedRule & { origin: string })[];
}

export interface Proposal {
  profile: string;
  rules: string[];
  /** Null if the rules cannot be saved. */
  diff: string | null;
}

export interface Description {
  /** Null while no worker runs. */
  provider: string | null;
  /** Why no cell can run, while the profile file is invalid. */
  problem: string | null;
  file: string | null;
  /** Set while the file waits for trust. The digest covers exactly what `review` shows. */
  untrusted: { digest: string; review: Grant[] } | null;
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
  denials: { id: string }[];
  usage: {
    wall_time: number;
    /** The part of `wall_time` spent waiting for a person, which no budget counts. */
    waiting_time: number;
    iterations: number | null;
    peak_memory: number | null;
    limits: Partial<Record<string, number>>;
  };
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
  discard_proposals: [object, object];
  log: [{ filter: string; limit: number }, { entries: LogEntry[] }];
}
