import type {
  Clock,
  DedupeResult,
  NewOutboxRow,
  OutboxBehind,
  OutboxEntry,
  OutboxFront,
  OutboxRow,
  OutboxStats,
  OutboxTable,
  Refusal,
  RefusedChoice,
  RefusedRow,
  RelayLease,
  Reservation,
  Snapshot,
  StandbyClaim,
  Transaction,
} from "../../index.ts";
import { ignore } from "../../support/async.ts";
import { describe } from "../../support/describe.ts";
import { invalidOption } from "../../support/options.ts";
import { MemoryDedupes } from "./dedupes.ts";
import { MemoryTransaction, type Transactions } from "./transaction.ts";

interface Row {
  readonly id: number;
  readonly target: string;
  readonly content: Omit<NewOutboxRow, "delay">;
  dueAt: number;
  refused?: { readonly refusal: Refusal; readonly refusedAt: string; readonly number: number };
}

interface Lease {
  readonly holder: string;
  /** The current one first. */
  terms: string[];
  expiresAt: number;
}

const GIVEN_BACK = -Infinity;

const laneOf = ({ id, key }: OutboxRow): string => (key === undefined ? `row ${id}` : `key ${key}`);

function withoutHeld(rows: readonly OutboxRow[], stuck: readonly OutboxRow[]): OutboxRow[] {
  const [lanes, ids] = [new Set(stuck.map(laneOf)), new Set(stuck.map(({ id }) => id))];
  return rows.filter((row) => ids.has(row.id) || !lanes.has(laneOf(row)));
}

/** One namespace's. It holds only committed rows, and each read sorts them all, which a test can afford. */
export class MemoryOutbox implements OutboxTable {
  readonly #rows = new Map<string, Row>();
  readonly #leases = new Map<string, Lease>();
  readonly #watchers = new Set<() => void>();
  /** Stands for the commit of each row that waits for one outside any transaction. */
  readonly #held = new WeakMap<NewOutboxRow, MemoryTransaction>();
  readonly #transactions: Transactions;
  readonly #dedupes: MemoryDedupes;
  readonly #clock: Clock;
  readonly #onWrite: (transaction: MemoryTransaction) => void;
  #lastId = 0;
  #refusals = 0;

  constructor(transactions: Transactions, clock: Clock, onWrite: (transaction: MemoryTransaction) => void) {
    this.#transactions = transactions;
    this.#clock = clock;
    this.#dedupes = new MemoryDedupes(clock);
    this.#onWrite = onWrite;
  }

  get targets(): string[] {
    return [...new Set([...[...this.#rows.values()].map(({ target }) => target), ...this.#leases.keys()])];
  }

  clear(): void {
    this.#rows.clear();
    this.#leases.clear();
    this.#dedupes.clear();
  }

  watch(onDue: () => void): () => void {
    this.#watchers.add(onDue);
    return () => this.#watchers.delete(onDue);
  }

  async write(tx: Transaction, targets: readonly string[], row: NewOutboxRow): Promise<void> {
    this.#takePlace(this.#transactions.of(tx), targets)(row);
  }

  async reserve(tx: Transaction, targets: readonly string[]): Promise<Reservation> {
    const transaction = this.#transactions.of(tx);
    const write = this.#takePlace(transaction, targets);
    transaction.reservations++;
    return {
      async fill(row) {
        transaction.checkOpen();
        transaction.reservations--;
        write(row);
      },
      dedupe: (claim) => this.#dedupes.claim(transaction, claim),
      cancel: async () => void transaction.reservations--,
    };
  }

  onHeld(row: NewOutboxRow): void {
    const publish = new MemoryTransaction();
    this.#held.set(row, publish);
    this.#onWrite(publish);
  }

  /** As part of another table's change. */
  add(transaction: MemoryTransaction, { targets, row }: OutboxEntry): void {
    transaction.onCommit(() => this.#held.get(row)?.commit());
    this.#takePlace(transaction, targets, ignore)(row);
  }

  async dedupe(claims: readonly StandbyClaim[]): Promise<DedupeResult[]> {
    const results: DedupeResult[] = [];
    for (const claim of claims) {
      if (this.#dedupes.isHeld(claim.name)) {
        results.push({ isHeld: true });
        continue;
      }
      const transaction = new MemoryTransaction();
      const firstId = await this.#dedupes.claim(transaction, claim);
      const rows = claim.standby.targets.map((_, index) => String(this.#lastId + 1 + index));
      if (firstId === undefined) this.add(transaction, claim.standby);
      transaction.commit();
      results.push(firstId === undefined ? { rows } : { firstId });
    }
    return results;
  }

  async postpone(rows: readonly string[], delay: number): Promise<void> {
    const now = this.#clock.elapsed();
    for (const row of rows.flatMap((id) => this.#rows.get(id) ?? [])) {
      if (row.dueAt > now) row.dueAt = Math.max(row.dueAt, now + delay);
    }
    this.#clock.after(delay, this.#announce);
  }

  async withdraw(rows: readonly string[]): Promise<void> {
    for (const id of rows) this.#rows.delete(id);
  }

  async sweep(): Promise<boolean> {
    this.#dedupes.sweep();
    return false;
  }

  async claim(lease: RelayLease): Promise<string[]> {
    const { targets, holder, duration } = lease;
    const now = this.#clock.elapsed();
    const earlier = targets.flatMap((target) => this.#leases.get(target) ?? []);
    if (earlier.some(({ expiresAt }) => expiresAt > now) || this.#due(lease).length === 0) return [];
    const goesOn = targets.length === 1 && earlier[0]?.expiresAt === GIVEN_BACK;
    const terms = [...new Set([...(goesOn ? [] : [holder]), ...earlier.flatMap(({ terms }) => terms)])];
    for (const target of targets) this.#leases.set(target, { holder, terms, expiresAt: now + duration });
    return terms;
  }

  async read(lease: RelayLease, limit: number, stuck: readonly OutboxRow[]): Promise<OutboxFront> {
    const front = this.#due(lease).slice(0, limit);
    return { rows: withoutHeld(front, stuck), isFull: front.length === limit };
  }

  async readBehind(
    lease: RelayLease,
    limit: number,
    stuck: readonly OutboxRow[],
    front: readonly OutboxRow[],
    cursor = "",
  ): Promise<OutboxBehind> {
    const due = withoutHeld(this.#due(lease), stuck);
    const inFront = new Set(front.map(laneOf));
    const next = [...new Set(due.map(laneOf))].filter((lane) => lane > cursor && !inFront.has(lane)).sort();
    const lanes = next.slice(0, limit);
    const room = new Map(lanes.map((lane) => [lane, Math.floor(limit / lanes.length)]));
    const rows = due.filter((row) => {
      const left = room.get(laneOf(row)) ?? 0;
      room.set(laneOf(row), left - 1);
      return left > 0;
    });
    return { rows, cursor: next.length > limit ? (lanes.at(-1) as string) : "" };
  }

  async settle({ targets, holder }: RelayLease, sent: readonly string[], giveBack: boolean): Promise<boolean> {
    const held = targets.flatMap((target) => this.#leases.get(target) ?? []).filter((lease) => lease.holder === holder);
    for (const lease of held) {
      lease.terms = lease.terms.slice(0, 1);
      if (giveBack) lease.expiresAt = targets.length === 1 ? GIVEN_BACK : this.#clock.elapsed();
    }
    if (held.length < targets.length) return false;
    for (const id of sent) this.#rows.delete(id);
    return true;
  }

  async refuse(id: string, { code, message }: Refusal): Promise<boolean> {
    const row = this.#rows.get(id);
    if (!row || row.refused) return false;
    const refusedAt = new Date(this.#clock.now()).toISOString();
    row.refused = { refusal: { code, message }, refusedAt, number: ++this.#refusals };
    return true;
  }

  async listRefused(limit: number, after = "0"): Promise<RefusedRow[]> {
    return [...this.#rows.values()]
      .sort((a, b) => a.id - b.id)
      .flatMap(({ refused, ...row }) =>
        refused && row.id > Number(after)
          ? { ...this.#view(row), refusal: refused.refusal, refusedAt: refused.refusedAt }
          : [],
      )
      .slice(0, limit);
  }

  async snapshotRefused(): Promise<Snapshot> {
    return { count: this.#chosen("all").length, asOf: String(this.#refusals) };
  }

  async replayRefused(choice: RefusedChoice): Promise<number> {
    const chosen = this.#chosen(choice);
    for (const row of chosen) row.refused = undefined;
    this.#announce();
    return chosen.length;
  }

  async dropRefused(choice: RefusedChoice): Promise<number> {
    const chosen = this.#chosen(choice);
    for (const { id } of chosen) this.#rows.delete(String(id));
    return chosen.length;
  }

  async stats(): Promise<OutboxStats> {
    const ages = [...this.#rows.values()].flatMap((row) => (row.refused ? [] : this.#view(row).age));
    const depth = ages.filter((age) => age >= 0).length;
    const age = Math.round(ages.reduce((oldest, each) => Math.max(oldest, each), 0));
    return { depth, age, delayed: ages.length - depth, refused: this.#rows.size - ages.length };
  }

  /** A prompt row stands where it took its place, however late it is written. */
  #takePlace(
    transaction: MemoryTransaction,
    targets: readonly string[],
    onWrite = this.#onWrite,
  ): (row: NewOutboxRow) => void {
    const places = targets.map((target) => ({ id: ++this.#lastId, target }));
    const takenAt = this.#clock.elapsed();
    return ({ delay, ...content }) => {
      const dueAt = delay === undefined ? takenAt : this.#clock.elapsed() + delay;
      onWrite(transaction);
      transaction.onCommit(() => {
        for (const place of places) this.#rows.set(String(place.id), { ...place, content, dueAt });
        const wait = dueAt - this.#clock.elapsed();
        if (wait > 0) this.#clock.after(wait, this.#announce);
        else this.#announce();
      });
    };
  }

  readonly #announce = (): void => {
    for (const onDue of this.#watchers) onDue();
  };

  #due({ targets }: RelayLease): OutboxRow[] {
    const now = this.#clock.elapsed();
    return [...this.#rows.values()]
      .filter(({ target, refused, dueAt }) => targets.includes(target) && !refused && dueAt <= now)
      .sort((a, b) => a.dueAt - b.dueAt || a.id - b.id)
      .map((row) => this.#view(row));
  }

  #view({ id, content, dueAt }: Row): OutboxRow {
    return { ...content, id: String(id), age: this.#clock.elapsed() - dueAt };
  }

  #chosen(choice: RefusedChoice): Row[] {
    const refused = [...this.#rows.values()].filter((row) => row.refused);
    if (choice === "all") return refused;
    if (!("asOf" in choice)) return refused.filter(({ id }) => choice.includes(String(id)));
    if (!/^\d+$/.test(choice.asOf))
      throw invalidOption(`asOf must come from snapshot(), but it is ${describe(choice.asOf)}.`);
    return refused.filter((row) => (row.refused?.number ?? 0) <= Number(choice.asOf));
  }
}
