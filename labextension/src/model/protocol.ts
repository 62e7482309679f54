/** Version 1 of the host's comm, as docs/comm.md describes it. */

export const COMM_TARGET = 'pysb';
export const PROTOCOL_VERSION = 1;
export const DENIAL_MIME_TYPE = 'application/vnd.pysb.denial+json';
export const MAX_IDS_PER_REQUEST = 500;

export type Scope = 'once' | 'session' | 'saved';
export type Risk = 'low' | 'medium' | 'high';

/** One way to answer a denial. With no rules, it is to refuse. */
export interface Choice {
  label: string;
  rules: string[];
  risk: Risk;
}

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
  /** The one that a person most likely wants comes first. */
  choices: Choice[];
  /** The id of the denial whose card shows this one. Calls that wait together share a card. */
  card: string;
  /** Some of the other targets that `count` covers. */
  others: string[];
  /** A sentence on why this is closed, where that is not plain. */
  reason: string | null;
  /** Why this kernel would not accept the rule. */
  obstacle: string | null;
  accepted: { scope: Scope; rule: string; rules?: string[] } | null;
  /** The call was held, and went on. */
  continued: boolean;
  /** A person refused this, now or earlier in the session. */
  refused: boolean;
  /** The run of the cell has ended. */
  finished: boolean;
  /** Nothing failed: a tool went without its settings file. */
  notice: boolean;
  /** What became of the withheld output that accepting would show, if the kernel kept one. */
  display?: 'kept' | 'shown' | 'gone';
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
  /** Only in the difference from the file that was trusted. */
  change?: 'added' | 'removed';
}

export interface Profile {
  name: string;
  selectable: boolean;
  rules: (RatedRule & { origin: string; removable?: boolean })[];
}

export interface Proposal {
  profile: string;
  rules: string[];
  /** `narrower` has the rules for the very paths that were used in a proposed folder. */
  review: (RatedRule & { narrower: string[] })[];
}

export type RulesByProfile = Record<string, string[]>;

export interface Description {
  /** Null while no worker runs. */
  provider: string | null;
  /** Why no cell can run, while the profile file is invalid. */
  problem: string | null;
  file: string | null;
  /** Set while the file waits for trust. The digest covers exactly what `review` shows. */
  untrusted: { digest: string; review: Grant[]; changes: Grant[] | null } | null;
  /** Whether there is trust in the file to take back. */
  has_trust: boolean;
  /** Why no cell can run until the kernel is restarted. */
  needs_restart: string | null;
  default: string | null;
  pinned: boolean;
  profiles: Profile[];
  grants: { profile: string; rule: string }[];
  held: string[];
  waiting_cell: { id: string; execution_count: number } | null;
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
  denials: { id: string; notice?: boolean }[];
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
  accept: [{ id: string; scope: Scope; choice: number }, object];
  refuse: [{ id: string }, object];
  revoke: [{ profile: string; rule: string }, object];
  remove_rule: [{ profile: string; rule: string }, object];
  trust: [{ digest: string }, object];
  untrust: [object, object];
  learn: [{ on: boolean; proposed?: RulesByProfile }, object];
  /** `diff` is null if the rules cannot be saved. */
  preview: [{ profile: string; rules: string[] }, { diff: string | null }];
  accept_proposals: [{ scope: Scope; rules: RulesByProfile; chosen: RulesByProfile }, object];
  discard_proposals: [object, object];
  log: [{ filter: string; limit: number }, { entries: LogEntry[] }];
}
