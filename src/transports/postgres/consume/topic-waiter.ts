import { Condition } from "../../../support/async.ts";
import type { Watch } from "../client/watch.ts";

/** Lets a reader sleep until one of its topics has news. It starts with news, since some may have come before it. */
export class TopicWaiter {
  readonly #condition = new Condition();
  readonly #stop: AbortSignal;
  readonly #unlisten: (() => void)[];
  #news = true;

  constructor(watch: Watch, watched: readonly string[], stop: AbortSignal) {
    this.#stop = stop;
    this.#unlisten = watched.map((topic) => watch.listen(topic, this.wake));
    stop.addEventListener("abort", this.#condition.notify);
  }

  readonly wake = (): void => {
    this.#news = true;
    this.#condition.notify();
  };

  /** Uses the news up. False once stopped. */
  async next(): Promise<boolean> {
    while (!this.#news && !this.#stop.aborted) await this.#condition.wait();
    this.#news = false;
    return !this.#stop.aborted;
  }

  close(): void {
    for (const unlisten of this.#unlisten) unlisten();
    this.#stop.removeEventListener("abort", this.#condition.notify);
  }
}
