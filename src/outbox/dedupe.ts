import { LanebusError } from "../errors.ts";
import type { DedupeClaim, DedupeResult, NewOutboxRow, OutboxTable, StandbyClaim, Transaction } from "../port/store.ts";
import type { Address } from "../publish/pending-publish.ts";
import type { Published, Write } from "../publish/publisher.ts";
import type { Admit } from "../publish/request.ts";
import { ignore } from "../support/async.ts";
import { Backoff } from "../support/backoff.ts";
import type { Clock } from "../support/clock.ts";
import { gather } from "../support/gather.ts";
import { sleep } from "../support/time.ts";
import { newToken } from "../support/token.ts";
import { HeldRows } from "./held-rows.ts";
import { Standbys } from "./standbys.ts";

export const DEFAULT_DEDUPE_WINDOW = 86_400_000;

type Try = (claim: StandbyClaim) => Promise<DedupeResult>;

function resultOf({ id }: Published, firstId: string | undefined): Published {
  return { id: firstId ?? id, duplicate: firstId !== undefined };
}

function stillHeld(type: string, timeout: number): LanebusError {
  return new LanebusError(
    "PUBLISH_TIMEOUT",
    `An open transaction has published "${type}" with this dedupe value, and did not end within ${timeout} ms. Nothing was sent: publish again with the same value.`,
  );
}

/** Publishes that go out only if they are the first with their value. A value is never taken without its event. */
export class Dedupe {
  readonly #table: OutboxTable;
  readonly #window: number;
  readonly #timeout: number;
  readonly #tryFirst: Try;
  /** Apart, so that new claims do not queue behind those that are known to be held. */
  readonly #tryAgain: Try;
  readonly #standbys: Standbys;
  readonly #underWay = new Set<Promise<unknown>>();

  constructor(table: OutboxTable, clock: Clock, window: number, publishTimeout: number) {
    this.#table = table;
    this.#window = window;
    this.#timeout = publishTimeout;
    const inBatches = (): Try =>
      gather(
        (claims: StandbyClaim[]) => table.dedupe(claims),
        ({ standby }) => standby.row.body.length,
      );
    this.#tryFirst = inBatches();
    this.#tryAgain = inBatches();
    this.#standbys = new Standbys(table, clock, publishTimeout);
  }

  /**
   * The event goes straight to the broker, in its place among plain publishes. A delayed copy is stored with the claim,
   * and goes in its stead if this process dies or the send fails, since others have been told that it is published.
   */
  async publish(
    value: string | number,
    targets: readonly string[],
    publish: (admit: Admit) => Promise<Published>,
  ): Promise<Published> {
    let firstId: string | undefined;
    const published = publish(async (address, body, id, send) => {
      const delay = Math.max(address.delay ?? 0, this.#standbys.delay);
      const row = { ...address, body, token: newToken(), delay };
      this.#table.onHeld?.(row);
      const result = await this.#claim({ ...this.#claimOf(value, address, id), standby: { targets, row } });
      if ("firstId" in result) firstId = result.firstId;
      else await this.#standbys.cover(result.rows, send);
    });
    this.#underWay.add(published);
    return resultOf(await published.finally(() => this.#underWay.delete(published)), firstId);
  }

  /** The place in `tx` is taken at once, as by any publish, and is filled or given up when the store has answered. */
  async publishIn(
    tx: Transaction,
    value: string | number,
    targets: readonly string[],
    publish: (write: Write) => Promise<Published>,
  ): Promise<Published> {
    const reserving = (HeldRows.of(tx) ?? this.#table).reserve(tx, targets);
    reserving.catch(ignore);
    let firstId: string | undefined;
    let isFilled = false;
    try {
      const published = await publish(async (address, body, id) => {
        const row: NewOutboxRow = { ...address, body, token: newToken() };
        const reservation = await reserving;
        firstId = await reservation.dedupe(this.#claimOf(value, address, id));
        if (firstId !== undefined) return this.#table.onHeld?.(row);
        isFilled = true;
        await reservation.fill(row);
      });
      return resultOf(published, firstId);
    } finally {
      if (!isFilled) await (await reserving).cancel();
    }
  }

  /** Resolves when the publishes so far have withdrawn their copies. */
  async settled(): Promise<void> {
    await Promise.allSettled(this.#underWay);
  }

  /** Holds no connection while it waits for a transaction that has the name. */
  async #claim(claim: StandbyClaim): Promise<Exclude<DedupeResult, { isHeld: true }>> {
    const deadline = performance.now() + this.#timeout;
    const backoff = new Backoff(5, 250);
    for (let result = await this.#tryFirst(claim); ; result = await this.#tryAgain(claim)) {
      if (!("isHeld" in result)) return result;
      const pause = backoff.next();
      if (performance.now() + pause >= deadline) throw stillHeld(claim.standby.row.type, this.#timeout);
      await sleep(pause);
    }
  }

  #claimOf(value: string | number, { type, to }: Address, id: string): DedupeClaim {
    return { name: JSON.stringify([type, to ?? "", String(value)]), id, window: this.#window };
  }
}
