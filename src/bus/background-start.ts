import type { Reporter } from "../consume/observe/reporter.ts";
import { hasCode, LanebusError } from "../errors.ts";
import { asBrokerError } from "../port/errors.ts";
import { Backoff } from "../support/backoff.ts";
import { sleep } from "../support/time.ts";

const SHORTEST_PAUSE = 100;
const LONGEST_PAUSE = 2000;

/** For `tolerateOutage`: a `setup` or `start` that cannot reach the broker resolves, and goes on trying. */
export class BackgroundStart {
  /** Why the last try failed. */
  fault: LanebusError | undefined;
  readonly #reporter: Reporter;
  readonly #stopping = new AbortController();
  #hasResolved = false;

  constructor(reporter: Reporter) {
    this.#reporter = reporter;
  }

  /** A broker that is back and refuses the bus is no outage, and a rollout should halt at it. */
  get isReady(): boolean {
    return this.#hasResolved && (this.fault?.code ?? "UNAVAILABLE") === "UNAVAILABLE";
  }

  async run(attempt: () => Promise<void>): Promise<void> {
    try {
      await attempt();
      this.fault = undefined;
    } catch (error) {
      if (!hasCode(error, "UNAVAILABLE")) {
        this.#hasResolved = false;
        throw error;
      }
      this.#note(error);
      void this.#retry(attempt);
    }
    this.#hasResolved = true;
  }

  stop(): void {
    this.#stopping.abort();
  }

  async #retry(attempt: () => Promise<void>): Promise<void> {
    const { signal } = this.#stopping;
    const backoff = new Backoff(SHORTEST_PAUSE, LONGEST_PAUSE);
    for (await sleep(backoff.next(), signal); !signal.aborted; await sleep(backoff.next(), signal)) {
      try {
        await attempt();
        this.fault = undefined;
        return;
      } catch (error) {
        this.#note(asBrokerError(error));
      }
    }
  }

  #note(cause: LanebusError): void {
    const isNews = cause.code !== this.fault?.code && !this.#stopping.signal.aborted;
    const message = `The bus has not finished starting, and keeps trying. The outbox keeps its events. ${cause.message}`;
    this.fault = new LanebusError(cause.code, message, { cause });
    if (isNews) this.#reporter.report(cause.code === "UNAVAILABLE" ? "warn" : "error", this.fault);
  }
}
