import { ISessionContext } from '@jupyterlab/apputils';
import { Kernel } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { Connection, isAlive } from './connection';
import { Denial, Description, MAX_IDS_PER_REQUEST, Operations, Profile } from './protocol';

const MAX_RETRY_SECONDS = 16;

/**
 * What a live kernel says of its sandbox. It is all forgotten when the kernel goes.
 *
 * A refused call is held only if the comm was opened before its cell was sent. So it is opened the
 * moment that a kernel starts or restarts, and waits in JupyterLab's queue ahead of any cell.
 */
export class Sandbox {
  constructor(private readonly session: ISessionContext) {
    session.kernelChanged.connect(this.onKernelChanged, this);
    // A page that leaves without a word would still count as a person who can answer.
    window.addEventListener('pagehide', this.onPageHide);
    this.onKernelChanged();
  }

  readonly changed = new Signal<this, void>(this);

  /** Null while there is no sandboxed kernel to ask. */
  description: Description | null = null;

  profile(name: string | null | undefined): Profile | undefined {
    return this.description?.profiles.find(profile => profile.name === name);
  }

  /** The kernel's word on an id: null if it has none, undefined while it is being asked. */
  denial(id: string): Denial | null | undefined {
    return this.connection ? this.denials.get(id) : null;
  }

  /** The denials that one card shows, the card's own first. */
  onCard(id: string): Denial[] {
    const known = [...this.denials.values()].filter(denial => denial?.card === id) as Denial[];
    return known.sort((one, other) => Number(other.id === id) - Number(one.id === id));
  }

  /** The oldest held call of each card. */
  get questions(): Denial[] {
    const held = (this.description?.held ?? []).flatMap(id => this.denials.get(id) ?? []);
    return held.filter((one, index) => held.findIndex(({ card }) => card === one.card) === index);
  }

  /** Keep `denial(id)` up to date, until the returned function is called. */
  watch(id: string): () => void {
    const watcher = { id };
    this.watchers.add(watcher);
    this.refresh();
    return () => this.watchers.delete(watcher);
  }

  async request<Op extends keyof Operations>(
    op: Op,
    fields: Operations[Op][0]
  ): Promise<Operations[Op][1]> {
    if (!this.connection) {
      throw new Error('This tab has no running sandboxed kernel.');
    }
    return this.connection.request(op, fields);
  }

  /** The denials that the kernel knows among these ids. */
  async lookUp(ids: string[]): Promise<Denial[]> {
    const known: Denial[] = [];
    for (let start = 0; start < ids.length; start += MAX_IDS_PER_REQUEST) {
      const batch = ids.slice(start, start + MAX_IDS_PER_REQUEST);
      known.push(...(await this.request('denials', { ids: batch })).denials);
    }
    return known;
  }

  /** Ask the kernel again. Calls that come while it is being asked share one more round. */
  refresh(): void {
    this.outdated = true;
    this.refreshing ??= Promise.resolve().then(async () => {
      while (this.outdated) {
        this.outdated = false;
        await this.fetch();
      }
      this.refreshing = null;
    });
  }

  dispose(): void {
    this.isDisposed = true;
    window.removeEventListener('pagehide', this.onPageHide);
    this.leaveKernel();
    Signal.clearData(this);
  }

  private async fetch(): Promise<void> {
    const connection = this.connection;
    if (!connection) {
      return;
    }
    try {
      const description = await connection.request('describe', {});
      const watched = Array.from(this.watchers, watcher => watcher.id);
      const ids = [...new Set([...watched, ...description.held])];
      const known = new Map((await this.lookUp(ids)).map(denial => [denial.id, denial]));
      if (connection === this.connection) {
        this.failures = 0;
        this.unfinishedLearning = null;
        this.description = description;
        this.denials = new Map(ids.map(id => [id, known.get(id) ?? null]));
        this.changed.emit();
      }
    } catch (error) {
      if (connection === this.connection) {
        console.warn('The sandboxed kernel could not be described.', error);
        this.reconnectLater(connection);
      }
    }
  }

  private reconnectLater(failed: Connection): void {
    const seconds = Math.min(2 ** this.failures++, MAX_RETRY_SECONDS);
    setTimeout(() => {
      if (failed === this.connection && this.failures) {
        this.disconnect();
        this.connect();
      }
    }, seconds * 1000);
  }

  private onKernelChanged(): void {
    const kernel = this.session.session?.kernel;
    if (kernel === this.kernel) {
      return; // The end of a restart.
    }
    this.leaveKernel();
    const adoptIf = (sandboxed: boolean | undefined) => {
      const isCurrent = kernel === this.session.session?.kernel && !this.isDisposed;
      if (sandboxed && kernel && isCurrent && !this.kernel) {
        this.kernel = kernel;
        kernel.statusChanged.connect(this.onStatus, this);
        kernel.connectionStatusChanged.connect(this.onConnectionStatus, this);
        this.connect();
      }
    };
    const spec = kernel && this.session.specsManager.specs?.kernelspecs[kernel.name];
    adoptIf(spec?.argv.includes('pysb_kernel.jupyter'));
    // A launcher of someone else's may hide the command.
    void kernel?.info.then(info => adoptIf(info.implementation.startsWith('pysb')));
  }

  private leaveKernel(): void {
    this.kernel?.statusChanged.disconnect(this.onStatus, this);
    this.kernel?.connectionStatusChanged.disconnect(this.onConnectionStatus, this);
    this.kernel = this.unfinishedLearning = null;
    this.disconnect();
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status === 'restarting' || status === 'autorestarting') {
      this.onRestart();
    } else if (status === 'dead') {
      this.disconnect();
    }
  }

  private onRestart(): void {
    if (this.description?.learning || this.description?.proposals.length) {
      const { learning, proposals } = this.description;
      const used = proposals.map(({ profile, review }): [string, string[]] => [
        profile,
        review.flatMap(({ rule, narrower }) => (narrower.length ? narrower : [rule]))
      ]);
      this.unfinishedLearning = { on: learning, proposed: Object.fromEntries(used) };
    }
    this.disconnect(false);
    queueMicrotask(() => this.connect()); // JupyterLab is about to empty its queue.
  }

  private onConnectionStatus(_: unknown, status: Kernel.ConnectionStatus): void {
    if (status !== 'connected' && this.connection?.isAnswered) {
      this.disconnect(); // Answers may be lost, and the kernel may be another by then.
    }
    this.connect();
  }

  private connect(): void {
    if (this.connection || !this.kernel || !isAlive(this.kernel)) {
      return;
    }
    const connection: Connection = new Connection(this.kernel, {
      changed: () => this.refresh(),
      closed: () => this.reconnectLater(connection),
      replaced: () => this.onRestart()
    });
    this.connection = connection;
    // These fail only if the kernel goes away, and then this runs again.
    connection.request('subscribe', {}).catch(() => undefined);
    if (this.unfinishedLearning) {
      connection.request('learn', this.unfinishedLearning).catch(() => undefined);
    }
    this.refresh();
  }

  private disconnect(tellTheHost = true): void {
    if (this.connection) {
      this.connection.close(tellTheHost);
      this.connection = null;
      this.description = null;
      this.denials.clear();
      this.changed.emit();
    }
  }

  private readonly onPageHide = () => this.disconnect();
  private kernel: Kernel.IKernelConnection | null = null;
  private connection: Connection | null = null;
  private denials = new Map<string, Denial | null>();
  private readonly watchers = new Set<{ id: string }>();
  /** Kept through a restart, so that "Restart Kernel and Run All" learns a whole notebook. */
  private unfinishedLearning: Operations['learn'][0] | null = null;
  private isDisposed = false;
  private failures = 0;
  private outdated = false;
  private refreshing: Promise<void> | null = null;
}

export function isAcceptable(denial: Denial | null | undefined): denial is Denial {
  return !!denial && ['open', 'held'].includes(denial.status) && firstToAllow(denial) >= 0;
}

/** The index of the first choice that grants something, or -1. */
export function firstToAllow(denial: Denial): number {
  return denial.choices.findIndex(choice => choice.rules.length > 0);
}

/** Such a question, as for installing packages, adds no rule. Its message says what it allows. */
export function isForOneCall(denial: Denial): boolean {
  return !!denial.rule?.startsWith('install=');
}
