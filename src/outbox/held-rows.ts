import { LanebusError } from "../errors.ts";
import type { DedupeClaim, NewOutboxRow, OutboxEntry, OutboxTable, Reservation, Transaction } from "../port/store.ts";

/** They go to the store in one statement, which other steps share, and which must end within seconds. */
const MAX_BYTES = 8_000_000;

const heldByTx = new WeakMap<object, HeldRows>();

interface Place {
  readonly targets: readonly string[];
  row: NewOutboxRow | "reserved" | "cancelled";
  /** The dedupe value that it has taken. */
  claim?: DedupeClaim;
}

/** Takes the outbox's place for a `tx`, and keeps its publishes in memory for a commit that is yet to begin. */
export class HeldRows implements Pick<OutboxTable, "write" | "reserve"> {
  readonly #table: OutboxTable;
  readonly #open: () => Promise<Transaction>;
  readonly #places: Place[] = [];
  #bytes = 0;
  #isClosed = false;

  /** `open` gives a transaction that the commit will be part of, for a publish that needs the store's answer first. */
  constructor(table: OutboxTable, tx: object, open: () => Promise<Transaction>) {
    this.#open = open;
    this.#table = table;
    heldByTx.set(tx, this);
  }

  static of(tx: Transaction): HeldRows | undefined {
    return heldByTx.get(tx);
  }

  async write(_: Transaction, targets: readonly string[], row: NewOutboxRow): Promise<void> {
    this.#fill(this.#takePlace(targets), row);
  }

  async reserve(_: Transaction, targets: readonly string[]): Promise<Reservation> {
    const place = this.#takePlace(targets);
    return {
      fill: async (row) => this.#fill(place, row),
      dedupe: async (claim) => {
        this.checkOpen();
        const firstId = await this.#claim(targets, claim);
        if (firstId === undefined) place.claim = claim;
        return firstId;
      },
      async cancel() {
        place.row = "cancelled";
      },
    };
  }

  /** A nested ROLLBACK frees a value and leaves its row here. This takes it again, or drops the row if another has it now. */
  async renewClaims(): Promise<void> {
    for (const place of this.#places) {
      if (!place.claim || typeof place.row === "string") continue;
      const firstId = await this.#claim(place.targets, place.claim);
      if (firstId !== undefined && firstId !== place.claim.id) place.row = "cancelled";
    }
  }

  /** In call order. */
  take(): OutboxEntry[] {
    this.close();
    return this.#places.flatMap(({ targets, row }) => {
      if (row !== "reserved") return row === "cancelled" ? [] : { targets, row };
      throw new LanebusError(
        "INVALID_STATE",
        "The commit came before publish() had written its event. Await it first.",
      );
    });
  }

  close(): void {
    this.#isClosed = true;
  }

  checkOpen(): void {
    if (!this.#isClosed) return;
    throw new LanebusError("INVALID_STATE", "The step's transaction is over. Await each use of ctx in the handler.");
  }

  async #claim(targets: readonly string[], claim: DedupeClaim): Promise<string | undefined> {
    const reservation = await this.#table.reserve(await this.#open(), targets);
    return reservation.dedupe(claim).finally(() => reservation.cancel());
  }

  #takePlace(targets: readonly string[]): Place {
    this.checkOpen();
    const place: Place = { targets, row: "reserved" };
    this.#places.push(place);
    return place;
  }

  #fill(place: Place, row: NewOutboxRow): void {
    this.checkOpen();
    this.#bytes += Buffer.byteLength(row.body);
    if (this.#bytes > MAX_BYTES) {
      throw new LanebusError(
        "EVENT_TOO_LARGE",
        `With this "${row.type}", the step has published over ${MAX_BYTES} bytes. Publish a part, and set a timer for the rest.`,
      );
    }
    place.row = row;
    this.#table.onHeld?.(row);
  }
}
