import { randomInt } from "node:crypto";
import { sleep } from "../../src/support/time.ts";
import { Child } from "../../test/support/child.ts";
import type { ServicePlan } from "./service.ts";

const COUNT = 2;
const PATIENCE = 60_000;

/** The processes of one service, as a client behind a load balancer sees them. */
export class Instances implements AsyncDisposable {
  readonly #program: URL;
  readonly #plan: ServicePlan;
  readonly #children: Child<string>[] = [];
  #isDisposed = false;

  constructor(program: URL, plan: ServicePlan) {
    this.#program = program;
    this.#plan = plan;
  }

  /** One after another, since the first creates the tables. */
  async start(): Promise<void> {
    for (let slot = 0; slot < COUNT; slot++) await this.#spawn(slot);
  }

  /** Resolves when its replacement serves. */
  async killOne(): Promise<void> {
    const slot = randomInt(COUNT);
    this.checkAlive();
    const [victim] = this.#children.splice(slot, 1);
    await victim?.kill();
    await this.#spawn(COUNT - 1);
  }

  checkAlive(): void {
    const ended = this.#children.find(({ exit }) => exit !== undefined);
    if (ended) throw new Error(`A process of ${this.#plan.name} ended by itself: ${ended.stderr.slice(-2000)}`);
  }

  /** Tries any instance until one says 200. */
  async call(method: string, path: string, body: object = {}): Promise<{ id: string }> {
    for (const until = performance.now() + PATIENCE; ; await sleep(100)) {
      try {
        const url = this.#children[randomInt(this.#children.length)]?.reports[0];
        if (!url) throw new Error("The instance is starting");
        const response = await fetch(url + path, { method, body: JSON.stringify(body) });
        const answer = await response.text();
        if (!response.ok) throw new Error(`${method} ${path} gave ${response.status}: ${answer}`);
        return JSON.parse(answer);
      } catch (error) {
        if (this.#isDisposed || performance.now() > until) throw error;
      }
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#isDisposed = true;
    await Promise.all(this.#children.map((child) => child.kill()));
  }

  async #spawn(slot: number): Promise<void> {
    const child = new Child<string>(this.#program, this.#plan);
    this.#children[slot] = child;
    for (; child.reports.length === 0; await sleep(20)) this.checkAlive();
  }
}
