import { Condition } from "../../../driver.ts";
import type { Link } from "./link.ts";

/** Lets a reader sleep until one of its topics has news, and through an outage. It starts with news. */
export class Waiter {
  readonly close: () => void;
  readonly #condition = new Condition();
  readonly #link: Link;
  readonly #stop: AbortSignal;
  #hasNews = true;

  constructor(link: Link, topics: readonly string[], stop: AbortSignal) {
    const unlisten = topics.map((topic) => link.listen(topic, this.wake));
    [this.#link, this.#stop] = [link, stop];
    stop.addEventListener("abort", this.wake);
    this.close = () => {
      for (const each of unlisten) each();
      stop.removeEventListener("abort", this.wake);
    };
  }

  readonly wake = (): void => {
    this.#hasNews = true;
    this.#condition.notify();
  };

  /** Uses the news up. False once stopped. */
  async next(): Promise<boolean> {
    while ((!this.#hasNews || this.#link.outage) && !this.#stop.aborted) await this.#condition.wait();
    this.#hasNews = false;
    return !this.#stop.aborted;
  }
}
