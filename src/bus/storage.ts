import type { Reporter } from "../consume/observe/reporter.ts";
import type { PublishFn } from "../consume/settings.ts";
import type { LanebusError } from "../errors.ts";
import { Inbox, sweepInbox } from "../inbox/inbox.ts";
import { Relay } from "../outbox/relay.ts";
import { publishIn } from "../outbox/write.ts";
import type { OutboxStats, StoreSession, Transaction } from "../port/store.ts";
import type { Batcher } from "../publish/batcher.ts";
import type { Published, Write } from "../publish/publisher.ts";
import { invalidOption } from "../support/options.ts";
import type { Link } from "./link.ts";
import { type RefusedEvents, refusedEventsOf } from "./refused.ts";

/**
 * The target of rows for the bus's own transport. Any other transport goes by the names of the groups on it. A broker
 * that is also a database brings a store unasked, perhaps one that buses on another broker use, so it has its own.
 */
function homeTarget({ transport }: Link): string {
  return transport.store ? "(database)" : "";
}

interface Way {
  readonly link: Link;
  readonly targets: [string, ...string[]];
  relay?: Relay;
}

export function needsStore(what: string): LanebusError {
  return invalidOption(`${what} needs a store. Pass one to createBus(), such as store: postgresStore(pool).`);
}

/** A bus's use of its store: a relay for each transport, and an inbox for each group that wants one. */
export class Storage {
  readonly #session: StoreSession;
  readonly #reporter: Reporter;
  readonly #home: Way;
  readonly #ways = new Map<Batcher, Way>();
  readonly #stopping = new AbortController();
  #sweeps = false;

  constructor(session: StoreSession, home: Link, reporter: Reporter) {
    this.#session = session;
    this.#reporter = reporter;
    this.#home = { link: home, targets: [homeTarget(home)] };
    this.#ways.set(home.batcher, this.#home);
  }

  addGroup(name: string, link: Link): void {
    const way = this.#ways.get(link.batcher);
    if (!way) this.#ways.set(link.batcher, { link, targets: [name] });
    else if (way !== this.#home) way.targets.push(name);
  }

  /** For a bus that publishes, and may never be set up. */
  relayHome(): void {
    this.#relay(this.#home);
  }

  /** Call once the groups exist: until then, a second transport such as `memory()` may have nobody to hear. */
  async setup(): Promise<void> {
    await this.#session.ready();
    for (const way of this.#ways.values()) this.#relay(way);
  }

  async publish(
    tx: Transaction,
    batchers: readonly Batcher[],
    publish: (write: Write) => Promise<Published>,
  ): Promise<Published> {
    const ways = batchers.map((batcher) => this.#ways.get(batcher) as Way);
    const targets = ways.map((way) => way.targets[0]);
    const published = await publishIn(this.#session.outbox, tx, targets, publish);
    for (const { relay } of ways) relay?.nudge();
    return published;
  }

  async inbox(group: string, publish: PublishFn): Promise<Inbox> {
    const inbox = await Inbox.open(this.#session.inbox, group, publish);
    if (!this.#sweeps) void sweepInbox(this.#session.inbox, this.#reporter, this.#stopping.signal);
    this.#sweeps = true;
    return inbox;
  }

  forgetGroup(group: string): Promise<void> {
    return this.#session.inbox.forget(group);
  }

  refused(): RefusedEvents {
    return refusedEventsOf(this.#session.outbox);
  }

  stats(): Promise<OutboxStats> {
    return this.#session.outbox.stats();
  }

  problems(): string[] {
    return [...this.#ways.values()].flatMap(({ relay }) => relay?.fault?.message ?? []);
  }

  /** The groups on other transports are stopping, and what went to `memory()` now would end with the process. */
  leaveOtherTransports(): void {
    for (const way of this.#ways.values()) if (way !== this.#home) void way.relay?.stop({ flush: false });
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    await Promise.all([...this.#ways.values()].map(({ relay }) => relay?.stop({ flush: true })));
  }

  close(): Promise<void> {
    return this.#session.close();
  }

  #relay(way: Way): void {
    if (way.relay || this.#stopping.signal.aborted) return;
    way.relay = new Relay(this.#session.outbox, way.link, way.targets, this.#reporter);
  }
}
