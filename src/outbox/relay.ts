import type { Reporter } from "../consume/observe/reporter.ts";
import { LanebusError } from "../errors.ts";
import { readOrUnreadable } from "../event/envelope.ts";
import { asBrokerError } from "../port/errors.ts";
import type { OutboxRow, OutboxTable, RelayLease } from "../port/store.ts";
import type { Connector } from "../publish/batcher.ts";
import { Condition } from "../support/async.ts";
import { Backoff } from "../support/backoff.ts";
import { afterUnref, sleep } from "../support/time.ts";
import { newToken } from "../support/token.ts";
import { OutboxErrorPolicy } from "./error-policy.ts";
import { type Forwarded, forward } from "./forward.ts";

/** The longest that a relay which is dead, frozen or cut off holds the others up. */
const LEASE_TIME = 5000;
/** From asking for the lease. The rest of it is for the last append and the delete. */
const SENDING_TIME = 3500;
/** This bus's idea of the broker's clock may be a little ahead. */
const CLOCK_MARGIN = 500;
/** A key may have to go one row at a time. After this long, the round ends so that the next can find other keys. */
const BUSY_KEY_TIME = 500;
const MAX_ROWS_PER_ROUND = 1000;
const SHORTEST_PAUSE = 2;
const IDLE_PAUSE = 500;
/** Longer than the idle pause, so that a relay in better health gets the next turn. */
const PAUSE_AFTER_FAULT = 1000;
const LAST_SENDING_TIME = 1000;

interface Reading {
  readonly rows: readonly OutboxRow[];
  /** Those that were not at the front. */
  readonly behind: ReadonlySet<OutboxRow>;
  readonly limit: number;
}

/**
 * Moves committed rows to one transport, in rounds: take the lease, read the first rows, send them, delete them. Every
 * read starts at a key's first row, so a transaction that commits late is found by a later round. It holds no connection
 * while it sends.
 */
export class Relay {
  /** Why the last round moved nothing. */
  fault: LanebusError | undefined;
  readonly #table: OutboxTable;
  readonly #connector: Connector;
  readonly #targets: RelayLease["targets"];
  readonly #reporter: Reporter;
  readonly #errorPolicy = new OutboxErrorPolicy();
  readonly #stopping = new AbortController();
  readonly #running: Promise<void>;
  readonly #backoff = new Backoff(SHORTEST_PAUSE, IDLE_PAUSE);
  readonly #nudged = new Condition();
  #pause = IDLE_PAUSE;
  #rowsPerRound = MAX_ROWS_PER_ROUND;
  /** Which keys behind the front have the next turn. */
  #cursor: string | undefined;
  #hasWritten = false;
  #isWoken = false;
  #endsAt = Infinity;
  /** After a lease that this relay did not give back, the others get the first turn. */
  #restsUntil = 0;

  constructor(table: OutboxTable, connector: Connector, targets: RelayLease["targets"], reporter: Reporter) {
    this.#table = table;
    this.#connector = connector;
    this.#targets = targets;
    this.#reporter = reporter;
    this.#running = this.#run();
  }

  /** This bus has written a row, so a commit is likely soon. Looking more often spares the commit a NOTIFY. */
  nudge(): void {
    this.#hasWritten = true;
    if (this.#pause > 2 * SHORTEST_PAUSE) this.#nudged.notify();
    this.#backoff.reset();
  }

  /** Rows have fallen due, perhaps too late for the round that is under way. */
  wake(): void {
    this.#isWoken = true;
    this.#nudged.notify();
  }

  /** With `flush`, a bus that has written rows first has a go at sending them: there may be no other relay. */
  stop({ flush }: { flush: boolean }): Promise<void> {
    this.#endsAt = Math.min(this.#endsAt, performance.now() + (flush ? LAST_SENDING_TIME : 0));
    this.#stopping.abort();
    this.#nudged.notify();
    return this.#running;
  }

  async #run(): Promise<void> {
    const { signal } = this.#stopping;
    while (!signal.aborted) {
      this.#isWoken = false;
      if (await this.#tryRound()) this.#backoff.reset();
      else if (this.fault) await sleep(PAUSE_AFTER_FAULT, signal, afterUnref);
      else if (!signal.aborted && !this.#isWoken) {
        this.#pause = this.#backoff.next();
        await this.#nudged.waitAtMost(this.#pause, afterUnref);
      }
    }
    let more = this.#hasWritten;
    while (more && performance.now() < this.#endsAt) more = await this.#tryRound();
  }

  /** Tells whether it got anywhere. */
  async #tryRound(): Promise<boolean> {
    try {
      const moved = await this.#round();
      this.fault = undefined;
      return moved;
    } catch (error) {
      const cause = asBrokerError(error);
      const isNews = cause.code !== this.fault?.code && !this.#stopping.signal.aborted;
      const message = `The outbox is not being relayed; its events are kept. ${cause.message}`;
      this.fault = new LanebusError(cause.code, message, { cause });
      if (isNews) this.#reporter.report("warn", this.fault);
      return false;
    }
  }

  async #round(): Promise<boolean> {
    const rest = this.#restsUntil - performance.now();
    if (rest > 0) await sleep(rest, this.#stopping.signal, afterUnref);
    const connection = await this.#connector.connect();
    // A relay that cannot send must leave the lease to one that can. The transport has reported why.
    if (connection.problem()) return false;
    const startedAt = performance.now();
    const sendUntil = startedAt + SENDING_TIME;
    const deadline = connection.now() + LEASE_TIME - CLOCK_MARGIN;
    // A group can be added while the round is under way.
    const lease: RelayLease = { holder: newToken(), targets: [...this.#targets], duration: LEASE_TIME };
    const [term, ...lapsed] = await this.#table.claim(lease);
    if (term === undefined) return false;
    this.#restsUntil = performance.now() + LEASE_TIME + PAUSE_AFTER_FAULT;
    if (lapsed.length > 0) await connection.revoke?.(lapsed);
    const reading = await this.#read(lease, sendUntil);
    const { rows, behind } = reading;
    let settled = 0;
    const settle = (sent: readonly OutboxRow[], giveBack = false): Promise<boolean> => {
      const ids = sent.slice(settled).map(({ id }) => id);
      settled = sent.length;
      return this.#table.settle(lease, ids, giveBack);
    };
    const round = await forward(connection, rows, {
      deadline,
      term,
      readAt: connection.now(),
      followsDoubt: lapsed.length > 0,
      mayGoOn: () => performance.now() < Math.min(sendUntil, this.#endsAt),
      mayRepeatKeys: busyKeyRule(reading, startedAt),
      isSuspect: (row) => this.#errorPolicy.isSuspect(row, behind.has(row)),
      settle,
    });
    const hopeless = this.#errorPolicy.hopeless(round);
    for (const [row, error] of hopeless) await this.#setAside(row, error);
    const inDoubt = isInDoubt(round);
    // Relays that each outlasted their lease would send the same rows for ever.
    if (!(await settle(round.sent, !inDoubt))) this.#rowsPerRound = Math.ceil((rows.length + 1) / 8);
    if (!inDoubt) this.#restsUntil = 0;
    if (round.sent.length + hopeless.length > 0) return true;
    const [error] = round.failed.values();
    if (error) throw error;
    return false;
  }

  /** Over a slow link, a full read could use up every lease, so one that fails or is slow makes the next smaller. */
  async #read(lease: RelayLease, sendUntil: number): Promise<Reading> {
    const limit = this.#rowsPerRound;
    this.#rowsPerRound = Math.ceil(limit / 8);
    const { stuck } = this.#errorPolicy;
    let { rows, isFull } = await this.#table.read(lease, limit, stuck);
    let behind: readonly OutboxRow[] = [];
    if (isFull && (stuck.length > 0 || hasFewKeys(rows))) {
      ({ rows: behind, cursor: this.#cursor } = await this.#table.readBehind(lease, limit, stuck, rows, this.#cursor));
      // Rows that fail can take a whole round, so they go last.
      const failed = new Set(stuck.map(({ id }) => id));
      rows = [...rows, ...behind].sort((a, b) => Number(failed.has(a.id)) - Number(failed.has(b.id)));
    }
    if (sendUntil - performance.now() > SENDING_TIME / 2) this.#rowsPerRound = Math.min(limit * 2, MAX_ROWS_PER_ROUND);
    return { rows, behind: new Set(behind), limit };
  }

  async #setAside(row: OutboxRow, cause: LanebusError): Promise<void> {
    if (!(await this.#table.refuse(row.id, cause))) return;
    const event = readOrUnreadable(row.id, row.type, row.body);
    const message = `Event ${event.id} (${event.type}) stays in the outbox until it is replayed or dropped through bus.refused(). ${cause.message}`;
    this.#reporter.report("error", new LanebusError(cause.code, message, { cause }), event);
  }
}

function hasFewKeys(rows: readonly OutboxRow[]): boolean {
  return new Set(rows.map((row) => row.key ?? row)).size <= Math.ceil(rows.length / 2);
}

/** A send that went unanswered may still arrive, and only the end of the lease shuts it out. */
function isInDoubt({ failed }: Forwarded): boolean {
  return [...failed].some(([{ key }, { code }]) => key !== undefined && code === "UNAVAILABLE");
}

/** Says how long a round goes on with the keys that have more than one row. */
function busyKeyRule(
  { behind, limit }: Reading,
  startedAt: number,
): (soFar: Forwarded, left: readonly OutboxRow[]) => boolean {
  let since: number | undefined;
  return (soFar, left) => {
    const now = performance.now();
    since ??= now;
    // They get as long as the rest of the round took, or a slow read or a slow refusal would starve them.
    if (now - since < since - startedAt) return true;
    // No other round can start before the lease ends.
    if (isInDoubt(soFar)) return true;
    const othersWait = soFar.sent.length >= limit / 2 && behind.size > 0 && !left.some((row) => behind.has(row));
    return !othersWait && now - since < BUSY_KEY_TIME;
  };
}
