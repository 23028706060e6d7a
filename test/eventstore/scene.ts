import { z } from "zod";
import { type Bus, type BusOptions, defineEvent, type GroupOptions, type Handler } from "../../src/index.ts";
import { Rig, statsOf, until } from "../../src/testing/conformance/rig.ts";
import { type EventStoreOptions, eventStore } from "../../src/transports/eventstore/index.ts";
import { Front } from "./front.ts";
import { versionOf } from "./stand-in/later.ts";
import { StandIn } from "./stand-in/server.ts";
import { Writer } from "./writer.ts";

export const schema = z.object({ key: z.string(), n: z.number() });
export const Stepped = defineEvent("Stepped", { schema, version: (step) => step.n });
export type Step = z.infer<typeof schema>;

export const GROUP = "g";
export const onRealServer = Boolean(process.env.EVENT_STORE_URL);
export const byKey: GroupOptions = { key: (event) => (event.data as Step | null)?.key ?? "none" };

/** Both ways to consume, for `describe.each`. */
export const MODES: [string, GroupOptions][] = [
  ["through a subscription", {}],
  // These tests give one key many dead letters.
  ["with a key", { ...byKey, parkKeys: false }],
];

/** A server, a stream and a namespace for one test. The server is the stand-in, unless EVENT_STORE_URL names one. */
export class Scene implements AsyncDisposable {
  readonly url: string;
  readonly port: number;
  readonly standIn: StandIn | undefined;
  readonly writer: Writer;
  readonly rig: Rig;
  readonly stream: string;
  readonly subscription: string;
  /** What the default handler was given. */
  readonly seen: number[] = [];
  readonly #proxies: AsyncDisposable[] = [];

  private constructor(standIn: StandIn | undefined) {
    this.standIn = standIn;
    this.url = standIn?.url ?? (process.env.EVENT_STORE_URL as string);
    this.port = Number(new URL(this.url).port);
    this.writer = new Writer(this.url);
    this.rig = new Rig(eventStore(this.url));
    this.stream = `steps-${this.rig.namespace}`;
    this.subscription = `${GROUP}@${this.rig.namespace}`;
  }

  static async set(version = versionOf(process.env.STAND_IN_VERSION)) {
    return new Scene(onRealServer ? undefined : await StandIn.launch({ version }));
  }

  /** It is closed after the buses have stopped. */
  keep<Proxy extends AsyncDisposable>(proxy: Proxy) {
    this.#proxies.push(proxy);
    return proxy;
  }

  async front() {
    return this.keep(await Front.before(this.url));
  }

  write(numbers: number[], key = "k", stream = this.stream) {
    return this.writer.append(
      stream,
      numbers.map((n) => ({ eventType: Stepped.type, data: { key, n } })),
    );
  }

  /** An instance that is not started yet. */
  define(
    group: GroupOptions = {},
    handler: Handler<Step> = ({ n }) => this.seen.push(n),
    transport: EventStoreOptions = {},
    options: Partial<BusOptions> = {},
  ) {
    const bus = this.rig.bus({ transport: eventStore({ url: this.url, pollInterval: 30, ...transport }), ...options });
    bus.group(GROUP, { external: this.stream, from: "beginning", ...group }).on(Stepped, handler);
    return bus;
  }

  async start(...definition: Parameters<Scene["define"]>) {
    const bus = this.define(...definition);
    await bus.start();
    return bus;
  }

  /** Creates the group's subscription as its owner would have, before lanebus came. */
  subscribe(config: object = {}) {
    return this.writer.subscribe(this.stream, this.subscription, config);
  }

  info() {
    return this.writer.info(this.stream, this.subscription);
  }

  untilSeen(count: number) {
    return until(
      () => new Set(this.seen).size >= count,
      () => ({ seen: this.seen, errors: this.rig.errors }),
    );
  }

  untilError(code: string, text = /./) {
    const matches = (error: Error & { code?: string }) => error.code === code && text.test(error.message);
    return until(
      () => this.rig.errors.some(matches),
      () => this.rig.errors,
    );
  }

  async letters(bus: Bus, count: number) {
    await until(() => (bus.health().groups[0]?.dead ?? 0) > 0);
    await until(async () => (await statsOf(bus, GROUP)).dead >= count);
    return bus.deadLetters(GROUP).list({ limit: 1000 });
  }

  async [Symbol.asyncDispose]() {
    await this.rig[Symbol.asyncDispose]();
    for (const proxy of this.#proxies) await proxy[Symbol.asyncDispose]();
    await this.standIn?.stop();
  }
}

export function ascending(numbers: number[]) {
  return numbers.toSorted((a, b) => a - b);
}

/** A read of the subscription of a `Scene`'s stream. */
export const PULL = /^GET \/subscriptions\/steps-[^/]+\/[^/]+\/\d+/;
