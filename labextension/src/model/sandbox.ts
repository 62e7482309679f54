import { ISessionContext } from '@jupyterlab/apputils';
import { Kernel } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { Connection, isRunning } from './connection';
import { Denial, Description, MAX_IDS_PER_REQUEST, Operations, Profile } from './protocol';

declare module './protocol' {
  interface Denial {
    /** Nothing failed: a tool went without its settings file. */
    notice: boolean;
    /** What became of the withheld output that accepting would show, if the kernel kept one. */
    display?: 'kept' | 'shown' | 'gone';
  }
}

const MAX_RETRY_SECONDS = 16;

/** What a notebook's live kernel says of its sandbox. It is all forgotten when the kernel goes. */
export class Sandbox {
  constructor(private readonly session: ISessionContext) {
    session.kernelChanged.connect(this.onKernelChanged, this);
    session.statusChanged.connect(this.followKernel, this);
    session.connectionStatusChanged.connect(this.followKernel, this);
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
      throw new Error('This notebook has no running sandboxed kernel.');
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
    this.kernel = null;
    this.disconnect();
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
        this.followKernel();
      }
    }, seconds * 1000);
  }

  private onKernelChanged(): void {
    this.kernel = null;
    this.disconnect();
    const kernel = this.session.session?.kernel;
    const adoptIf = (sandboxed: boolean | undefined) => {
      if (sandboxed && kernel && kernel === this.session.session?.kernel && !this.isDisposed) {
        this.kernel = kernel;
        this.followKernel();
      }
    };
    void kernel?.info.then(info => adoptIf(info.implementation.startsWith('pysb')));
    // After a reload, `info` waits for the running cell, which may come to wait for us.
    void kernel?.spec.then(spec => adoptIf(spec?.argv.includes('pysb_kernel.jupyter')));
  }

  private followKernel(): void {
    if (this.kernel?.connectionStatus !== 'connected' || !isRunning(this.kernel)) {
      this.disconnect();
    } else if (!this.connection) {
      this.connection = new Connection(
        this.kernel,
        () => this.refresh(),
        () => this.disconnect()
      );
      // It fails only if the kernel goes away, and then this runs again.
      this.connection.request('subscribe', {}).catch(() => undefined);
      this.refresh();
    }
  }

  private disconnect(): void {
    if (this.connection) {
      this.connection.close();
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
  private isDisposed = false;
  private failures = 0;
  private outdated = false;
  private refreshing: Promise<void> | null = null;
}

export function isAcceptable(denial: Denial | null | undefined): denial is Denial {
  return !!denial?.rule && !denial.obstacle && ['open', 'held'].includes(denial.status);
}
