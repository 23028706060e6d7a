import { afterAll, beforeAll, expect, it, type TestContext } from "vitest";
import { defineEvent } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { Rig, type Step, until } from "../../src/testing/conformance/rig.ts";
import type { Broker } from "../support/broker.ts";
import { Child } from "../support/child.ts";
import { TcpProxy } from "../support/proxy.ts";
import type { Plan, Report } from "./worker.ts";

export type Launch = () => Promise<Broker>;

/** No group listens to it. */
export const Bulky = defineEvent<string>("bulky");

/** Every transport moves a dead instance's keys within this time. */
export const TAKEOVER_TIME = 10_000;
/** What an upper bound on time is stretched by, for a loaded machine. */
export const SLACK = 10_000;

const NO_LINK = new Error("This broker has no link to do harm to");

/** A fresh namespace on a broker, with the buses, proxies and processes of one test. */
export class Stage extends Rig {
  readonly broker: Broker;
  readonly #props: AsyncDisposable[] = [];

  constructor(broker: Broker) {
    super(broker.transport());
    this.broker = broker;
  }

  /** Disposes of it when the test is over. */
  keep<Prop extends AsyncDisposable>(prop: Prop) {
    this.#props.push(prop);
    return prop;
  }

  async proxy() {
    if (this.broker.port === 0) throw NO_LINK;
    return this.keep(await TcpProxy.to(this.broker));
  }

  /** An instance of group "g" in a process of its own. */
  spawn(plan: Partial<Plan> = {}) {
    return this.keep(new Worker({ url: this.broker.url, namespace: this.namespace, ...plan }));
  }

  async worker(plan?: Partial<Plan>) {
    const worker = this.spawn(plan);
    await worker.until(() => worker.said("started").length > 0);
    return worker;
  }

  codes() {
    return this.errors.map((error) => (error as { code?: string }).code);
  }

  override async [Symbol.asyncDispose]() {
    await super[Symbol.asyncDispose]();
    await Promise.all(this.#props.map((prop) => prop[Symbol.asyncDispose]()));
  }
}

export class Worker extends Child<Report> {
  constructor(plan: Plan) {
    super(new URL("./worker.ts", import.meta.url), plan);
  }

  said(what: Report["what"]) {
    return this.reports.filter((report) => report.what === what);
  }

  until(condition: () => unknown) {
    return until(condition, () => [this.exit, this.stderr, this.reports.slice(-20)]);
  }
}

/** Launches one broker for the enclosing suite, and gives an `it` whose tests each get a stage on it. */
export function scenariosOn(launch: Launch, pace: "concurrent" | "sequential") {
  let broker: Broker;
  beforeAll(async () => {
    broker = await launch();
  });
  afterAll(() => broker?.dispose());
  return (name: string, play: (stage: Stage, context: TestContext) => Promise<void>) =>
    it(name, { concurrent: pace === "concurrent" }, async (context) => {
      const stage = new Stage(broker);
      await play(stage, context)
        .finally(() => stage[Symbol.asyncDispose]())
        .catch((error) => (error === NO_LINK ? context.skip(error.message) : Promise.reject(error)));
    });
}

/** After a fault a key may step back and run forward again, but it never skips. */
export function expectNoSkips(steps: readonly number[] | undefined, count: number) {
  const skips = steps?.filter((n, index) => n > (steps[index - 1] ?? 0) + 1);
  expect({ skips, last: Math.max(...(steps ?? [])) }, `steps: ${steps}`).toEqual({ skips: [], last: count });
}

export function nameOf({ key, n }: Step) {
  return `${key}.${n}`;
}

/** Calls `action` with 1, 2, 3… until the returned function is called, which gives the last number. */
export function steadily(interval: number, action: (n: number) => unknown) {
  const stop = new AbortController();
  const running = (async () => {
    let n = 0;
    while (!stop.signal.aborted) {
      action(++n);
      await sleep(interval, stop.signal);
    }
    return n;
  })();
  return () => {
    stop.abort();
    return running;
  };
}
