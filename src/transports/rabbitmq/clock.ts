import type { Message } from "amqplib";
import { ignore } from "../../support/async.ts";
import { endsWithin, idlyAfter, sleep } from "../../support/time.ts";
import { newToken } from "../../transport/token.ts";
import type { Access } from "./record-queue.ts";
import { PRIVATE } from "./topology.ts";
import type { Wire } from "./wire.ts";

const READING_TIME = 3000;
const READING_INTERVAL = 10 * 60_000;
/** The broker gives whole seconds, so a smaller difference says nothing. */
const TOLERANCE = 1000;

/** This host's clock, corrected if it is far from the broker's. The broker shows its time when a message expires. */
export class Clock {
  readonly #access: Access;
  #offset = 0;

  constructor(access: Access) {
    this.#access = access;
  }

  readonly now = (): number => Date.now() + this.#offset;

  /** Whether this host's clock is far from the broker's. */
  get corrects(): boolean {
    return this.#offset !== 0;
  }

  /** Without an answer, as during an alarm, the clock stays as it was. */
  set(): Promise<void> {
    return this.#access.line.use((wire) => this.#read(wire)).catch(ignore);
  }

  async keep(stop: AbortSignal): Promise<void> {
    for (
      await sleep(READING_INTERVAL, stop, idlyAfter);
      !stop.aborted;
      await sleep(READING_INTERVAL, stop, idlyAfter)
    ) {
      await this.set();
    }
  }

  async #read(wire: Wire): Promise<void> {
    const { names, outlet } = this.#access;
    const { channel } = wire;
    const [there, back] = [`clock/${newToken()}`, `clock/${newToken()}`];
    const expiry = { messageTtl: 0, expires: 60_000, deadLetterExchange: names.control, deadLetterRoutingKey: back };
    for (const key of [there, back]) {
      await channel.assertQueue(names.own(key), key === there ? { ...PRIVATE, ...expiry } : PRIVATE);
      await channel.bindQueue(names.own(key), names.control, key);
    }
    const expired = new Promise<Message>((resolve) => {
      wire.onDelivery = resolve;
    });
    await wire.subscribe(names.own(back), 1);
    const sentAt = Date.now();
    await outlet.sendJson(names.control, there, null, { persistent: false });
    if (await endsWithin(READING_TIME, wire.race(expired))) {
      const time = Number((await expired).properties.headers?.["x-death"]?.[0]?.time.value) * 1000 + 500;
      const far = time < sentAt - TOLERANCE || time > Date.now() + TOLERANCE;
      this.#offset = far ? Math.round(time - (sentAt + Date.now()) / 2) : 0;
    }
    await channel.deleteQueue(names.own(there));
  }
}
