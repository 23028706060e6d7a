/** What a driver's readers leave out, below the engine, which would hide an entry too many. */
import { expect, onTestFinished } from "vitest";
import { type Entry, type Interest, type LogDriver, type Reader, routeOf } from "../../src/port/driver.ts";
import type { FetchLimit, OpenSettings, Outgoing } from "../../src/port/transport.ts";
import { newToken } from "../../src/support/token.ts";
import { range } from "../../src/testing/conformance/rig.ts";

export const INTEREST: Interest = { group: "g", patterns: ["one", "some.*"] };
export const ROOMY: FetchLimit = { events: 256, bytes: 1024 * 1024 };

export async function driverOn<Driver extends LogDriver>(open: (settings: OpenSettings) => Promise<Driver>) {
  const namespace = `t${Math.random().toString(36).slice(2)}`;
  const driver = await open({ namespace, service: "test", partitions: 16, retention: undefined, report() {} });
  onTestFinished(() => driver.close());
  return { driver, namespace };
}

type Kind = readonly [type: string, to?: string];

const HEARD: Kind[] = [["one"], ["some.a"], ["other", "g"], ["some.b.c"], ["one", "g"]];
const UNHEARD: Kind[] = [["one.more"], ["some"], ["other"], ["other", "h"]];

/** Appends events, of which every `every`th is of `INTEREST`. Gives the bodies of those, by partition. */
export async function appendMix(driver: LogDriver, count: number, partitions: number, every: number) {
  const heard = range(partitions).map((): string[] => []);
  const events = range(count, 1).map((n): Outgoing => {
    const kinds = n % every === 0 ? HEARD : UNHEARD;
    const [type, to] = kinds[Math.floor(n / every) % kinds.length] as Kind;
    const [partition, body] = [n % partitions, `${n} ${newToken()}`];
    if (kinds === HEARD) heard[partition]?.push(body);
    return { type, to, body, partition, delay: undefined, note: undefined, token: newToken() };
  });
  for (let from = 0; from < count; from += 1000)
    expect((await driver.append(events.slice(from, from + 1000))).filter(Boolean)).toEqual([]);
  return heard;
}

/** Reads a partition as a claim does, and holds the reader to its word on what it has passed. */
export class Follower {
  readonly bodies: string[] = [];
  position: number;
  readonly #reader: Reader;

  private constructor(reader: Reader, position: number) {
    this.#reader = reader;
    this.position = position;
  }

  static async open(driver: LogDriver, partition: number, after = 0) {
    const stop = new AbortController();
    const reader = await driver.route(routeOf(partition)).open(after, stop.signal, INTEREST);
    onTestFinished(() => {
      stop.abort();
      return reader.close();
    });
    return new Follower(reader, after);
  }

  async readUntil(isEnough: (follower: Follower) => boolean, limit = ROOMY) {
    while (!isEnough(this)) {
      for (const entry of await this.#reader.read(limit)) this.#take(entry);
      this.position = Math.max(this.position, this.#reader.passed ?? 0);
    }
    return this.bodies;
  }

  read(count: number, limit = ROOMY) {
    return this.readUntil(({ bodies }) => bodies.length >= count, limit);
  }

  #take({ position, body }: Entry) {
    expect(position).toBeGreaterThan(this.position);
    this.position = position;
    this.bodies.push(Buffer.from(body).toString());
  }
}
